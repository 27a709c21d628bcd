import json

import pytest

import tellback
from support import write_json, write_lines
from support.data import RED, png
from support.models import ScriptedLM

CANNOT = "Cannot answer from the caption"
WORDS = ["ant", "bee", "cat", "dog", "eel", "fox"]


@pytest.fixture
def animals(tmp_path):
    """Each item has a question that its caption answers, and one that anyone can."""
    for word in WORDS:
        (tmp_path / f"{word}.png").write_bytes(png(RED, comment=word))
    common = {"question": "What is wet?", "choices": ["sand", "water", "dust"], "answer": "water"}
    rows = [
        {"id": word, "images": [f"{word}.png"]}
        | {
            "questions": [
                {"question": "Which?", "choices": [word, "x", "y"], "answer": word},
                common,
            ]
        }
        for word in WORDS
    ]
    return {
        "data": write_lines(tmp_path / "questions.jsonl", rows),
        "captions": write_json(tmp_path / "captions.json", {word: word for word in WORDS}),
    }


def careful(seen):
    caption = seen.text.split("\n")[1]
    if "wet" in seen.text:
        return seen.letter_of("water")
    if caption and f". {caption}\n" in seen.text:
        return seen.letter_of(caption)
    return seen.letter_of(CANNOT if CANNOT in seen.text else "x")


def test_a_careful_reader_is_fit(animals):
    result = tellback.audit_reader(reader=ScriptedLM(careful), **animals)
    (figures,) = result["readers"]
    assert {n: e["value"] for n, e in figures["accuracy"].items()} == {
        "true": 1,
        "empty": 0.5,
        "swapped": 0.5,
    }
    assert (
        figures["cannot_answer_on_empty"],
        figures["shuffle_agreement"],
        figures["unparsed"],
    ) == (0.5, 1, 0)
    assert figures["questions_per_second"] > 0
    assert result["fit"]


@pytest.mark.parametrize(
    ("reply", "faults"),
    [
        ("A", ["gain only 0.0 points", "it picks A", "survive reshuffling"]),
        ("Hm", ["100% of its replies are unparsed"]),
    ],
)
def test_a_reader_that_ignores_the_caption_is_unfit(animals, reply, faults):
    result = tellback.audit_reader(reader=ScriptedLM(lambda _: reply), **animals)
    assert not result["fit"]
    assert all(fault in result["verdict"] for fault in ["is unfit", *faults])


def test_two_readers_through_the_command(animals, serve, cli):
    strict = serve(lambda seen: seen.letter_of(CANNOT) if "wet" in seen.text else careful(seen))
    arguments = [
        *("audit", "reader", "--data", animals["data"], "--captions", animals["captions"]),
        *("--reader", "local-chat-completions", "--reader_args", strict.args + "_strict"),
        *("--second_reader", "local-chat-completions", "--second_reader_args", serve(careful).args),
    ]
    comparison = json.loads(cli(*arguments, "--json").stdout)["comparison"]
    assert comparison == {"agreement": 0.5, "unearned_credit": [0, 0.5], "more_lenient": "scripted"}
    assert cli(*arguments).stdout.splitlines()[-1].startswith("scripted is fit")


def test_guessable_questions_and_the_gap_to_the_media(animals, tmp_path):
    def looking(seen):
        assert seen.colors == [RED]
        return next(line[0] for line in seen.text.split("\n") if line[3:] in [*WORDS, "water"])

    write_json(animals["captions"], dict.fromkeys(WORDS, "ant"))
    result = tellback.audit_questions(
        reader=ScriptedLM(careful), model=ScriptedLM(looking), **animals
    )
    assert [question["id"] for question in result["guessable"]] == [f"{word}/1" for word in WORDS]
    caption = (7 + 5 * (1 / 3 + 0.05)) / 12
    expected = {"media": 1, "blind": 0.5, "chance": 1 / 3, "caption": caption, "gap": 1 - caption}
    assert {name: e["value"] for name, e in result["scores"].items()} == pytest.approx(expected)


def test_an_audit_of_one_cluster_gives_a_result(tmp_path):
    asked = {"question": "Which?\nA. ant\nB. bee", "dim": "order"}
    rows = [{"video_id": "7", "answer": "A. ant"}, {"video_id": "7_reverse", "answer": "B. bee"}]
    result = tellback.audit_reader(
        "video",
        data=write_lines(tmp_path / "questions.jsonl", [row | asked for row in rows]),
        captions=write_json(tmp_path / "captions.json", {"7": "ant", "7_reverse": "bee"}),
        reader=ScriptedLM(lambda seen: seen.letter_of(seen.text.split("\n")[1] or "ant")),
    )
    assert (result["fit"], "its gain could be chance" in result["verdict"]) == (False, True)
