import json

import pytest

import tellback
from support import read_lines, write_json
from support.clips import write_clip
from support.data import RED, png
from support.models import ScriptedLM
from tellback import InputError, RunError
from tellback.authoring import drafts

# For each aspect: the reply that writes its question, and the reply that writes its distractors.
SCRIPT = {
    "good": ("Question: What color is it?\nAnswer: red.", "1. Green\n2. Blue\n3. Gray"),
    "late": ("What shape is shown?", "circle, star, and heart"),
    "noise": ("A nice picture.", ""),
    "again": ("Q: What color is this?\nRed", ""),
    "few": ("How many are there?\nOne", "One, Two"),
    "echo": ("Where is the kitchen table?\nKitchen", "Garden, Attic, Cellar"),
    "long": ("Why so?\nBecause someone painted it by hand", "Rust, Heat, Age"),
    "easy": ("What do cows drink?\nWater", "Wine, Tea, Cola"),
    "unseen": ("Who made it?\nAnn", "Bob, Cy, Di"),
    "double": ("How does it look?\nPlain", "Flat, Busy, Dark"),
}
REASONS = {
    "noise": "malformed_question",
    "again": "duplicate",
    "few": "malformed_options",
    "echo": "giveaway",
    "long": "giveaway",
    "easy": "guessable",
    "unseen": "answered_otherwise",
    "double": "distractor_true",
}


def vlm(seen):
    text = seen.text
    if "Write a question" in text:
        return SCRIPT[text.split("question about ")[1].split()[0]][0]
    if "one to three words" in text:
        return "Square"
    if "Name three other" in text:
        question = text.split(">")[-1].split("?")[0].strip()
        return next(wrong for written, wrong in SCRIPT.values() if question in written)
    if "yes or no" in text:
        return "Yes." if '"Flat"' in text else "No."
    options = {line[3:]: line[0] for line in text.split("\n")}
    return next(options[seen] for seen in ("Red", "Square", "Bob", "Plain") if seen in options)


def guesser(seen):
    assert "Caption:\n\n" in seen.text
    return seen.letter_of("Water") if "cows" in seen.text else "A"


@pytest.fixture
def write(tmp_path):
    (tmp_path / "media").mkdir()
    (tmp_path / "media/one.png").write_bytes(png(RED))
    taxonomy = write_json(tmp_path / "taxonomy.json", {name: [] for name in SCRIPT})

    def run(model=None, **settings):
        given = {"model": model or ScriptedLM(vlm), "reader": ScriptedLM(guesser), "per_item": 10}
        given |= {"taxonomy": taxonomy, "output_path": tmp_path / "set"}
        return tellback.questions(tmp_path / "media", **given | settings)

    return run


def test_each_check_drops_its_own_kind(write, tmp_path):
    references = write_json(tmp_path / "references.json", {"one.png": "A red square."})
    result = write(model := ScriptedLM(vlm), references=references)
    assert {
        r["category"]: r["reason"] for r in read_lines(tmp_path / "set/rejects.jsonl")
    } == REASONS
    assert [step["left"] for step in result["funnel"]] == [9, 8, 7, 5, 4, 3, 2]
    calls = {stage: cost["calls"] for stage, cost in result["spent"].items()}
    assert calls == {
        "write": 10,
        "answer": 1,
        "distract": 8,
        "top_up": 1,
        "blind": 15,
        "look": 4,
        "check": 9,
    }
    assert all(calls[stage] <= most for stage, most in write(dry_run=True)["calls"].items())
    (row,) = read_lines(tmp_path / "set/questions.jsonl")
    assert row["labels"] == "model-labelled: written by ScriptedLM, filtered by ScriptedLM"
    assert [(q["answer"], sorted(q["choices"])) for q in row["questions"]] == [
        ("Red", ["Blue", "Gray", "Green", "Red"]),
        ("Square", ["Circle", "Heart", "Square", "Star"]),
    ]
    assert all(seen.colors == [RED] for seen in model.seen)
    assert ["A red square." in seen.text for seen in model.seen] == [True] * 11 + [False] * 22


@pytest.mark.parametrize("benchmark", ["captionqa", "video"])
def test_the_set_runs_unchanged(write, tmp_path, benchmark):
    if benchmark == "video":
        (tmp_path / "media/one.png").unlink()
        write_clip(tmp_path / "media/one.mp4", [(RED, 100)] * 3)
    assert write()["benchmark"] == benchmark
    result = tellback.run(benchmark, model=ScriptedLM(), reader=ScriptedLM(), data=tmp_path / "set")
    assert result["n"] == 2
    assert any("model-labelled" in note for note in result["notes"])


def test_a_failed_stage_resumes(write):
    def failing(seen):
        return None if "Who made it? Ann is" in seen.text else vlm(seen)

    with pytest.raises(RunError, match="distract is incomplete"):
        write(ScriptedLM(failing), model_args="model=m")
    result = write(ScriptedLM(vlm), model_args="model=m")
    assert [result["spent"][stage]["reused"] for stage in ("write", "distract")] == [10, 7]
    assert result["kept"] == 2


def test_no_survivor_is_an_error_that_shows_why(write, tmp_path):
    with pytest.raises(RunError, match="10 malformed_question"):
        write(ScriptedLM(lambda _: "A picture."))
    assert not (tmp_path / "set/questions.jsonl").exists()
    assert read_lines(tmp_path / "set/rejects.jsonl")[0]["replies"] == {"write": "A picture."}


def test_an_edited_set_is_not_overwritten(write, tmp_path):
    write()
    write()
    with (tmp_path / "set/questions.jsonl").open("a") as stream:
        stream.write("\n")
    with pytest.raises(InputError, match="was edited"):
        write()


def test_a_dry_run_needs_no_model(write, cli, tmp_path):
    done = cli("questions", tmp_path / "media", "--dry_run", "--per_item", 2, "--json")
    assert sum(json.loads(done.stdout)["calls"].values()) == 22


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("Sure!\n**Question:** Who waves?\n**Answer:** A child.", ("Who waves?", "A child")),
        ("Q: Who waves?\nA: a child", ("Who waves?", "A child")),
        ("Who waves? Who runs?", ("Who waves?", "")),
        ("<think>Who waves?", ("", "")),
    ],
)
def test_reading_a_drafted_question(reply, read):
    assert drafts.parse_question(reply) == read


@pytest.mark.parametrize(
    "reply",
    ["1. tan. 2. pink. 3. gray.", "1. Tan, 2. Pink, 3. Gray", "- tan\n- red\n- pink\n- gray"],
)
def test_reading_distractors(reply):
    assert drafts.parse_distractors(reply, "Red") == ["Tan", "Pink", "Gray"]
