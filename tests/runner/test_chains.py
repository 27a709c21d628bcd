"""Stages that read each other: the example in three stages, and plug-ins with a `caption_task`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tellback
from support import REPOSITORY, read_lines, write_json
from support.models import ScriptedLM
from support.server import Raw, completion
from support.stand_ins import replace_back_ends, run_lm_eval
from tellback import InputError, RunError

CAPTIONS = {
    "careful": ["orange", "orange, blue", "orange, blue, white", "blue, pink"],
    "wild": ["pink, red", "orange, red, pink", "pink", "green, blue, red, gray"],
}
COUNTS = {"careful": [(1, 1), (2, 2), (3, 3), (1, 2)], "wild": [(0, 2), (1, 3), (0, 1), (1, 4)]}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(REPOSITORY / "examples/benchmarks/checklist", Path("checklist"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def captioner(captions):
    remaining = iter(captions)
    return lambda _: next(remaining)


def reader(seen):
    """Each word of a caption is a claim, and the facts support those that they contain."""
    if seen.text.startswith("List the separate"):
        words = seen.text.partition("\n\n")[2].split(", ")
        return "\n".join(f"- {word}" for word in words if word)
    facts, claims = seen.text.partition("\n")[0], re.findall(r"^(\d+)\. (.*)", seen.text, re.M)
    return f"```json\n{json.dumps({number: claim in facts for number, claim in claims})}\n```"


def run(name="careful", script=reader, captions=None, **settings):
    given = {"reader": ScriptedLM(script), "reader_args": "model=judge", "output_path": name}
    if name in CAPTIONS:
        given |= {"model": ScriptedLM(captioner(captions or CAPTIONS[name]))}
        given |= {"model_args": f"model={name}"}
    else:
        given |= {"captions": captions}
    return tellback.run("checklist", include_path="checklist", **given | settings)


def ratio(pairs):
    return sum(pair[0] for pair in pairs) / sum(pair[1] for pair in pairs)


def jackknife(statistic, count):
    parts = np.array([statistic([i for i in range(count) if i != out]) for out in range(count)])
    return np.sqrt((count - 1) * parts.var())


def test_three_stages_give_one_result_named_after_the_model(mine):
    result = run()
    right, asked = np.array(COUNTS["careful"]).T
    error = np.sqrt(4 / 3 * (((right - 7 / 8 * asked) / 8) ** 2).sum())
    assert (result["model"], result["task"], result["n"]) == ("careful", "checklist", 4)
    assert result["metrics"]["supported,flexible"] == 7 / 8
    assert result["metrics"]["supported_stderr,flexible"] == pytest.approx(error)
    assert json.loads(Path(result["files"]["captions"]).read_text())["2"] == "orange, blue"
    never = ScriptedLM(lambda _: pytest.fail("asked again"))
    assert run(model=never, reader=never)["metrics"] == result["metrics"]
    again = tellback.score("checklist", "careful", include_path=mine)
    assert (again["model"], again["metrics"]) == ("careful", result["metrics"])
    page = Path("careful/report.html").read_text()
    assert (page.count("image/webp"), "orange, blue, white" in page) == (4, True)
    row = tellback.items("careful", include_path=mine)[3]
    assert (row["caption"], row["supported"], row["supported_2"]) == ("blue, pink", 0.5, 2)
    assert (row["earlier_reply"], row["picked"]) == ("- blue\n- pink", "[true, false]")


def test_each_model_loads_once_and_the_reader_once_for_a_sweep(mine, caplog):
    caplog.set_level("INFO")
    models = [ScriptedLM(captioner(captions)) for captions in CAPTIONS.values()]
    swept = run(model=models, model_args=["model=careful", "model=wild"], output_path="sweep")
    assert re.findall(r"Loading (\w+)", caplog.text) == ["careful", "wild", "judge"]
    assert [row["run"] for row in swept["table"]["rows"]] == ["careful", "wild"]
    assert "not made alike" not in str(swept["table"]["footnotes"])
    (pair,) = tellback.compare("sweep", include_path=mine)["pairs"]
    assert (pair["diff"], pair["clusters"]) == (pytest.approx(2 / 10 - 7 / 8), 4)


def one_claim_at_a_time(mine):
    edit(
        mine / "hooks.py",
        '[{"claims": claims}] if claims else []',
        """[{"id": f"{doc['id']}/{n}", "claims": [x]} for n, x in enumerate(claims)]""",
    )
    edit(mine / "hooks.py", "(sum(picked or []), count)", "sum(picked or [])")
    edit(mine / "hooks.py", '"supported", RATIO,', '"supported",')


def test_runs_that_made_other_items_are_paired_by_their_images(mine):
    one_claim_at_a_time(mine)
    assert [run(name)["n"] for name in CAPTIONS] == [8, 10]
    (pair,) = tellback.compare("careful", "wild", include_path=mine)["pairs"]

    def gap(kept):
        careful, wild = ([COUNTS[name][i] for i in kept] for name in CAPTIONS)
        return ratio(wild) - ratio(careful)

    margin = 3.182446 * jackknife(gap, 4)  # Student's t with three degrees of freedom
    assert pair["diff"] == pytest.approx(gap(range(4)))
    assert pair["ci95"][1] >= pair["diff"] + margin - 1e-6
    assert (pair["n"], pair["p"]) == (4, pytest.approx(2 / 2**4))


def test_other_data_behind_made_items_is_refused(mine):
    run()
    run("wild", limit=3)
    with pytest.raises(InputError, match="documents were made"):
        tellback.compare("careful", "wild", include_path=mine)
    edit(mine / "data/pictures.csv", "five blue", "six blue")
    run("wild")
    with pytest.raises(InputError, match="documents were made"):
        tellback.compare("careful", "wild", include_path=mine)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "checklist_caption.yaml",
            "Describe",
            "Praise",
            "prompts .*checklist_caption.*--vary prompt",
        ),
        (
            "checklist_caption.yaml",
            "version: 1",
            "version: 2",
            r"version .*checklist_caption \(1\b",
        ),
        ("checklist_claims.yaml", "on each line", "a line", "prompts of checklist_claims"),
        ("checklist_claims.yaml", "version: 1", "version: 2", "version of checklist_claims"),
        (
            "checklist_claims.yaml",
            "metadata:",
            "generation_kwargs: {max_gen_toks: 9}\nmetadata:",
            "reader of checklist_claims",
        ),
    ],
)
def test_runs_whose_earlier_stages_differ_are_refused(mine, name, old, new, message):
    run()
    edit(mine / name, old, new)
    run("wild")
    with pytest.raises(InputError, match=message):
        tellback.compare("careful", "wild", include_path=mine)


def test_an_option_that_only_an_earlier_stage_uses_is_compared(mine):
    with (mine / "hooks.py").open("a") as hooks:
        hooks.write(
            "class Styled(Options):\n    style: str = 'short'\n"
            "def styled(options, inputs):\n"
            "    return [doc | {'style': options.style} for doc in pictures(options, inputs)]\n"
        )
    edit(mine / "checklist_claims.yaml", "pictures", "styled\noptions: !function hooks.Styled")
    run(), run("wild", options={"style": "long"})
    with pytest.raises(InputError, match="documents of checklist_claims"):
        tellback.compare("careful", "wild", include_path=mine)


def test_documents_that_cannot_be_paired_with_their_replies_are_refused(mine):
    with (mine / "hooks.py").open("a") as hooks:
        for name in ("asked", "graded"):
            hooks.write(
                f"def {name}(options, inputs):\n"
                f"    return [d | {{'id': d['id'] + n + '{name}', 'claims': ['x']}}\n"
                "            for d in pictures(options, inputs) for n in 'ab']\n"
            )
    edit(mine / "checklist_claims.yaml", "hooks.pictures", "hooks.asked")
    edit(mine / "checklist.yaml", "pictures\ndocuments_from: !function hooks.checklist", "graded")
    with pytest.raises(InputError, match=r"1agraded.*1aasked"):
        run(script=lambda _: pytest.fail("asked"))


def test_a_fourth_stage_reads_the_third(mine):
    one_claim_at_a_time(mine)
    text = (mine / "checklist.yaml").read_text().replace("task: checklist", "task: tally")
    text = text.replace("checklist_claims", "checklist").replace("hooks.checklist", "hooks.tally")
    (mine / "tally.yaml").write_text(text)
    edit(
        mine / "hooks.py",
        'BENCHMARK = Benchmark(name="checklist", tasks=["checklist"]',
        "def tally(doc, earlier):\n"
        '    return [{"claims": ["white" if all("true" in s.reply for s in earlier) else "no"]}]\n'
        'BENCHMARK = Benchmark(name="checklist", tasks=["tally"]',
    )
    result = run()
    assert (result["model"], result["metrics"]["supported,flexible"]) == ("careful", 3 / 4)


def test_a_limit_counts_images_all_along_the_chain(mine):
    result = run(limit=2)
    assert (result["n"], result["metrics"]["claims,flexible"]) == (2, 1.5)
    table = tellback.table("careful", include_path=mine)
    assert list(table["footnotes"].values()) == [
        "A subset of 2 of the 4 images, not the whole set."
    ]


def test_given_captions_stand_for_the_models_stage(mine):
    write_json(Path("mine.json"), dict(zip("1234", CAPTIONS["wild"], strict=True)))
    run()
    results = [run("read", captions=source) for source in ("mine.json", "careful")]
    assert [(r["model"], r["metrics"]["supported,flexible"]) for r in results] == [
        ("mine", 2 / 10),
        ("careful", 7 / 8),
    ]
    assert Path("read/report.html").read_text().count("image/webp") == 4


def test_an_item_with_nothing_to_ask_is_counted_and_none_at_all_is_no_score(mine):
    result = run(captions=["orange", "", "blue", "pink"])
    (note,) = [note for note in result["typed_notes"] if note["kind"] == "no_documents"]
    assert (note["level"], note["count"], note["total"], note["ids"]) == ("warning", 1, 4, ["2"])
    latex = tellback.table("careful", include_path=mine, output_path="t.tex")["files"]["table"]
    assert "\\textsuperscript{a}1 of 4 items gave nothing to ask" in Path(latex).read_text()
    with pytest.raises(RunError, match="nothing to ask"):
        run("wild", lambda _: "")


def test_a_middle_stages_cut_off_list_is_unfinished_and_not_short(mine, serve):
    def wordy(seen):
        is_long = seen.text.startswith("List") and "white" in seen.text
        return Raw(body=completion(reader(seen), "length")) if is_long else reader(seen)

    served = {"reader": "local-chat-completions", "reader_args": serve(wordy).args}
    with pytest.raises(RunError, match=r"checklist_claims .*no score"):
        run(**served)
    result = run(options={"allow_unfinished": True}, **served)
    notes = [(n["kind"], n["stage"], n["ids"]) for n in result["typed_notes"]]
    assert ("unfinished", "checklist_claims", ["3"]) in notes


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("checklist.yaml", "reads: checklist_claims", "reads: claims", "Unknown task"),
        ("checklist_claims.yaml", "reads: checklist_caption", "reads: checklist", "in a circle"),
        ("checklist.yaml", "reads: checklist_claims", "reads: checklist", "in a circle"),
        ("checklist.yaml", "reads: checklist_claims", "reads: [a, b]", "one task"),
        ("checklist.yaml", "reads: checklist_claims", "", "reads no stage"),
        (
            "checklist.yaml",
            "answered_by: reader",
            "answered_by: judge",
            "checker, model, reader",
        ),
        ("checklist.yaml", "answered_by: reader", "answered_by: model", "loaded only once"),
        ("checklist_caption.yaml", "by: model", "by: reader", "no images"),
        ("checklist.yaml", "{{ target }}", "{{ facts }}", "template fails"),
        ("checklist_claims.yaml", "inputs.caption", "inputs.reply", "template fails"),
        ("checklist.yaml", "supported,flexible", "support,flexible", "headline metric"),
        ("checklist.yaml", "metadata:", "controls: [blind]\nmetadata:", "with a `question`"),
        ("hooks.py", "earlier[0].reply", "earlier[0].text", "`documents_from` fails"),
        ("hooks.py", '[{"claims": claims}]', '[{"claims": claims}] * 2', "several documents"),
        ("hooks.py", "@reading\n", "", "@reading"),
        ("hooks.py", '"claims": count,', "", "no finite `claims`"),
        ("hooks.py", "(sum(picked or []), count)", "count", "numerator"),
        ("hooks.py", '"supported", RATIO,', '"supported",', "a RATIO"),
        ("hooks.py", "(sum(picked or []), count)", "(2, count)", "bounds"),
        ("checklist_claims.yaml", "reads: checklist_caption", "", "add `reads: checklist_caption`"),
        ("checklist.yaml", "!function hooks.outcome", "hooks.outcome", "!function hooks.outcome"),
        ("hooks.py", 'tasks=["checklist"]', 'tasks=["checklist_claims"]', "needs a hook"),
    ],
)
def test_a_faulty_chain_is_refused_before_a_model_is_asked(mine, name, old, new, message):
    edit(mine / name, old, new)
    never, options = (
        ScriptedLM(lambda _: pytest.fail("asked")),
        {"blind": True} if "blind" in new else {},
    )
    with pytest.raises(InputError, match=message):
        run(model=never, reader=never, options=options)


@pytest.fixture
def lm_eval(monkeypatch):
    def call(task, script, name, folder="checklist", **options):
        replace_back_ends(monkeypatch, script)
        Path(name).mkdir(exist_ok=True)  # so that no hub is asked about it
        run_lm_eval(
            monkeypatch,
            *("--include_path", folder, "--tasks", task, "--model_args", f"pretrained={name}"),
            *("--metadata", json.dumps({"tellback": options}), "--log_samples"),
            *("--output_path", f"out/{task}"),
        )
        return f"out/{task}"

    return call


def test_under_the_stock_command_each_stage_is_one_call(mine, lm_eval):
    captions = lm_eval("checklist_caption", captioner(CAPTIONS["wild"]), "vlm")
    with pytest.raises(InputError, match=r"finished .*checklist_claims"):
        lm_eval("checklist", reader, "judge", captions=captions)
    with pytest.raises(InputError, match="output folder"):
        lm_eval("checklist_claims", reader, "judge")
    claims = lm_eval("checklist_claims", reader, "judge", captions=captions)
    scores = lm_eval("checklist", reader, "judge", captions=claims)
    (row,) = tellback.table(scores, include_path=mine)["rows"]
    assert (row["run"], row["cells"][0]["value"]) == ("vlm", 2 / 10)
    theirs = sorted(tellback.items(scores, include_path=mine), key=lambda row: row["id"])
    run("wild", captions=[row["caption"] for row in theirs])
    ours = tellback.items("wild", include_path=mine)
    assert tellback.compare("wild", scores, include_path=mine, vary="reader")["table"]["rows"]
    assert [r | {"checkpoint": "vlm"} for r in ours] == theirs


# Written from the released docs alone: it knows none of our option classes.
TWO_STAGES = {
    "hooks.py": """
from pathlib import Path
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Documents
from tellback.tasks.metrics import Metric, share
from tellback.tasks.options import Options

DATA = Path(__file__).parents[1] / "checklist/data"

class Asking(Options):
    word: str = "blue"

def pictures(options, inputs):
    docs = Documents({"id": n, "cluster": n, "groups": {}, "target": ""} for n in "1234")
    for doc in docs if inputs else []:
        doc["inputs"] = {"images": [str(DATA / f"{doc['id']}.png")]}
    return docs

def questions(options, inputs):
    rest = {"groups": {}, "target": "yes", "inputs": {"word": options.word}}
    return Documents({"id": f"q{n}", "cluster": "all", "caption_id": n, **rest} for n in "1234")

def length(doc, readings):
    return {"length": len(readings[0]), "picked": len(readings[0]), "unparsed": 0}

def lengths(docs):
    return [Metric("length")]

def outcome(doc, readings):
    return {"acc": int(readings[0] == doc["target"]), "picked": readings[0], "unparsed": 0}

def metrics(docs):
    return [share("acc")]

BENCHMARK = Benchmark(name="pair", tasks=["pair"], caption_task="pair_caption")
""",
    "pair_caption.yaml": """
task: pair_caption
class: !function tellback.tasks.task.TellbackTask
documents: !function hooks.pictures
doc_to_image: !function tellback.tasks.documents.images
doc_to_text: Describe it.
process_results: !function hooks.length
metrics: !function hooks.lengths
""",
    "pair.yaml": """
task: pair
class: !function tellback.tasks.task.TellbackTask
options: !function hooks.Asking
documents: !function hooks.questions
doc_to_text: "{{ inputs.word }}? {{ inputs.caption }}"
process_results: !function hooks.outcome
metrics: !function hooks.metrics
""",
}


def has_the_word(seen):
    word, caption = seen.text.split("? ")
    return "yes" if word in caption else "no"


@pytest.fixture
def pair(mine):
    Path("pair").mkdir()
    for name, text in TWO_STAGES.items():
        Path("pair", name).write_text(text)
    return Path("pair")


def test_a_caption_task_needs_none_of_our_option_classes(pair):
    given = {"reader": ScriptedLM(has_the_word), "reader_args": "model=r", "include_path": pair}
    model = {"model": ScriptedLM(captioner(CAPTIONS["careful"])), "model_args": "model=vlm"}
    result = tellback.run("pair", options={"word": "pink"}, output_path="a", **model, **given)
    assert (result["model"], result["metrics"]["acc,none"]) == ("vlm", 1 / 4)
    assert read_lines(result["files"]["samples"])[1]["doc"]["inputs"]["caption"] == "orange, blue"
    assert Path("a/report.html").read_text().count("image/webp") == 4
    result = tellback.run("pair", captions="a", output_path="b", **given)
    assert (result["model"], result["metrics"]["acc,none"]) == ("vlm", 3 / 4)
    assert tellback.run("pair", task="pair_caption", output_path="a", **model, **given)["n"] == 4


def test_a_caption_task_takes_two_stock_calls(pair, lm_eval):
    captions = lm_eval("pair_caption", captioner(CAPTIONS["careful"]), "vlm", "pair")
    scores = lm_eval("pair", has_the_word, "reader", "pair", captions=captions)
    (row,) = tellback.table(scores, include_path=pair)["rows"]
    assert (row["run"], row["cells"][0]["value"]) == ("vlm", 3 / 4)


def test_a_question_that_no_caption_will_match_is_refused_before_captioning(pair):
    edit(pair / "hooks.py", '**rest} for n in "1234"', '**rest} for n in "1235"')
    never = ScriptedLM(lambda _: pytest.fail("asked"))
    with pytest.raises(InputError, match=r"1 of 4.*: 5\b"):
        tellback.run("pair", model=never, reader=never, include_path=pair)


def test_the_model_may_answer_two_stages_on_one_load(pair, caplog):
    caplog.set_level("INFO")
    text = TWO_STAGES["pair_caption.yaml"].replace("task: pair_caption", "task: revised")
    text = text.replace("Describe it.", "'Revise: {{ inputs.caption }}'")
    (pair / "revised.yaml").write_text(f"{text}answered_by: model\nreads: pair_caption\n")
    edit(pair / "pair.yaml", "task: pair\n", "task: pair\nreads: revised\n")
    model = ScriptedLM(lambda seen: "blue" if "Revise: red" in seen.text else "red")
    given = {"reader": ScriptedLM(has_the_word), "reader_args": "model=r", "include_path": pair}
    result = tellback.run("pair", model=model, model_args="model=vlm", **given)
    assert (result["model"], result["metrics"]["acc,none"]) == ("vlm", 1)
    assert [len(seen.colors) for seen in model.seen] == [1] * 8
    assert re.findall(r"Loading (\w+)", caplog.text) == ["vlm", "r"]
    captions = write_json(Path("given.json"), dict.fromkeys("1234", "red"))
    with pytest.raises(InputError, match=r"revised .*stages"):
        tellback.run("pair", task="revised", model=model, captions=captions, **given)


def test_every_cut_off_reply_within_a_limit_gets_more_room(serve):
    folder = REPOSITORY / "examples/benchmarks/counting"
    cut_off = Raw(body=completion("Let me see", "length"))
    server = serve(lambda seen: "3" if seen.settings["max_tokens"] >= 64 else cut_off)
    served = {"model": "local-chat-completions", "model_args": server.args}
    result = tellback.run("counting", include_path=folder, limit=0.5, **served)
    again = [seen for seen in server.seen if seen.settings["max_tokens"] == 64]
    assert (result["n"], result["metrics"]["unparsed,flexible"], len(again)) == (8, 0, 8)
