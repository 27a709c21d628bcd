import gc
import json
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from lm_eval.api.registry import model_registry, register_model

import tellback
from support import write_json, write_lines
from support.data import answer_charts, judge, name_colors, read_colors
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.harness import guards

SCRIPTS = {
    "reader": read_colors,
    "vlm": lambda seen: (
        name_colors if "Describe" in seen.text else judge if "dhow" in seen.text else answer_charts
    )(seen),
}


class Counted(ScriptedLM):
    """Records each load, with the number of models still in memory at that moment."""

    loads, alive = [], weakref.WeakSet()

    def __init__(self, script, **_):
        super().__init__(SCRIPTS[script])
        self.loads.append((script, len(self.alive)))
        self.alive.add(self)


@pytest.fixture
def models():
    if "counted" not in model_registry:
        register_model("counted")(Counted)
    gc.collect()
    Counted.loads.clear()
    return {
        "model": "counted",
        "model_args": "script=vlm",
        "reader": "counted",
        "reader_args": "script=reader",
    }


def test_each_model_loads_once_after_the_last_is_released(models, captionqa, encqa, crai, tmp_path):
    sets = {"captionqa": captionqa, "encqa": encqa, "crai": crai}
    results = tellback.run(list(sets), data=sets, output_path=tmp_path / "run", **models)
    assert Counted.loads == [("vlm", 0), ("reader", 0)]
    assert [r["metrics"][r["headline"]] for r in results] == pytest.approx([1, 2 / 6, 1])
    captions = json.loads((tmp_path / "run/captions.json").read_text())
    assert captions == {"nat_1": "red", "nat_2": "green", "emb_1": "blue red"}

    again = tellback.run(list(sets), data=sets, output_path=tmp_path / "run", **models)
    assert len(Counted.loads) == 2
    assert [r["metrics"] for r in again] == [r["metrics"] for r in results]
    assert len(list((tmp_path / "run").glob("samples_*"))) == 4


def test_run_score_and_the_harness_agree(encqa, tmp_path):
    result = tellback.run(
        "encqa", model=ScriptedLM(answer_charts), data=encqa, output_path=tmp_path / "run"
    )
    harness, _ = stock("encqa", ScriptedLM(answer_charts), {"data": str(encqa)})
    assert result["metrics"] == {
        k: None if v == "N/A" else v for k, v in harness.items() if "," in k
    }
    assert (
        json.loads(next((tmp_path / "run").glob("results_*")).read_text())["results"]["encqa"]
        == harness
    )
    for given in ({}, {"data": encqa}):
        assert tellback.score("encqa", tmp_path / "run", **given)["metrics"] == result["metrics"]


def test_a_limit_counts_images_with_or_without_captions(captionqa):
    captioner, reader = ScriptedLM(name_colors), ScriptedLM(read_colors)
    result = tellback.run("captionqa", model=captioner, reader=reader, data=captionqa, limit=2)
    assert (len(captioner.seen), result["n"]) == (2, 4)
    captions = captionqa / "captions.json"
    given = {"reader": reader, "captions": captions, "data": captionqa}
    assert tellback.run("captionqa", limit=2, **given)["n"] == 4


def test_gen_kwargs_leave_the_reader_alone(captionqa):
    captioner, reader = ScriptedLM(name_colors), ScriptedLM(read_colors)
    tellback.run(
        "captionqa", model=captioner, reader=reader, data=captionqa, gen_kwargs="max_gen_toks=9"
    )
    assert [lm.seen[0].settings["max_gen_toks"] for lm in (captioner, reader)] == [9, 4]


def test_captioning_alone_keeps_a_users_own_captions_file(captionqa):
    before = (captionqa / "captions.json").read_text()
    result = tellback.run(
        "captionqa",
        task="captionqa_caption",
        model=ScriptedLM(),
        data=captionqa,
        output_path=captionqa,
    )
    assert (captionqa / "captions.json").read_text() == before
    assert result["files"]["captions"].endswith("captions_captionqa_caption.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reader": None, "reader_args": None}, "text-only"),
        ({"reader": "hff"}, "mean 'hf'"),
        ({"reader": "google/flan-t5-base"}, "--reader_args pretrained=google/flan-t5-base"),
        ({"reader": "hf", "reader_args": "pretraind=x"}, "Use 'pretrained'"),
        (
            {"reader": "hf", "reader_args": "pretrained=/no/such/folder"},
            "/no/such/folder.*--reader_args",
        ),
        ({"reader": "hf", "reader_args": "pretrained=x,dtype=float33"}, "Unknown dtype"),
        ({"reader": "hf", "reader_args": "pretrained=x,device=cuda:99"}, "no device cuda:99"),
        (
            {"reader": "local-chat-completions", "reader_args": "model=x"},
            "address",
        ),
        ({"reader_args": "gpt2"}, r"Part 1.*--reader_args"),
        ({"model": "hf"}, "takes no images"),
        ({"processor_args": "size=3"}, "--processor_args need"),
        ({"split": "natral"}, "'natural'"),
        ({"task": "encqa_cot"}, "task.*'encqa_cot'"),
        ({"options": {"promt": "short"}}, "'prompt'"),
        ({"options": {"prompt": "taxonomy"}}, "go together"),
        ({"gen_kwargs": "max_gen_toks=many"}, "max_gen_toks is 'many'"),
        ({"gen_kwargs": "max_gen_tok=9"}, "'max_gen_toks'"),
        ({"reader_gen_kwargs": "temprature=0.7"}, "'temperature'"),
        ({"gen_kwargs": {"captionqa_captoin": {"top_p": 1}}}, "'captionqa_caption'"),
        ({"options": {"encqa": {"data": "x"}}}, r"options.*'encqa'"),
        ({"calibrate": True}, "Leave out --calibrate"),
        ({"include_path": "/no/such/folder"}, "/no/such/folder"),
        ({"batch_size": "0"}, "batch size"),
        ({"limit": 0}, "--limit is 0"),
    ],
)
def test_mistakes_are_found_before_any_model_loads(models, captionqa, change, message):
    with pytest.raises(InputError, match=message):
        tellback.run("captionqa", data=captionqa, **models | change)
    assert not Counted.loads


def test_a_broken_image_is_named_before_any_model_loads(models, captionqa):
    (captionqa / "green.png").write_text("password=hunter2")
    with pytest.raises(InputError, match=r"green\.png: .*readable"):
        tellback.run("captionqa", data=captionqa, **models)
    assert not Counted.loads


def test_samples_are_not_scored_against_another_option_order(captionqa, tmp_path):
    row = {
        "id": "nat_1",
        "question": "Is it red or tan?",
        "choices": ["red", "tan"],
        "answer": "red",
    }
    own = write_lines(tmp_path / "set.jsonl", [row])
    captions = write_json(tmp_path / "captions.json", {"nat_1": "red"})
    options = {"yes_no": "paper"}
    tellback.run(
        "captionqa",
        reader=ScriptedLM(),
        captions=captions,
        data=own,
        options=options,
        output_path=tmp_path / "run",
    )
    with pytest.raises(InputError, match="asked differently"):
        tellback.score("captionqa", tmp_path / "run", data=own)


def test_a_torn_samples_file_is_refused_with_its_line(encqa, tmp_path):
    result = tellback.run(
        "encqa", model=ScriptedLM(), data=encqa, output_path=tmp_path / "run", report=False
    )
    samples = Path(result["files"]["samples"])
    samples.write_text(samples.read_text()[:-50])
    with pytest.raises(InputError, match=r"line 12: .*JSON"):
        tellback.score("encqa", samples)


@pytest.mark.parametrize("captioning", [True, False])
def test_a_run_and_its_report_read_the_data_and_each_reply_once(captionqa, tmp_path, captioning):
    (mine := tmp_path / "mine").mkdir()
    (mine / "logged.py").write_text(
        "from tellback.tasks.definition import reading\n"
        "@reading\n"
        "def letter(reply, doc):\n"
        f"    with open({str(log := tmp_path / 'log')!r}, 'a') as log:\n"
        "        print(doc['id'], file=log)\n"
        "    return reply\n"
    )
    (mine / "logged.yaml").write_text(
        "task: logged\ninclude: captionqa/captionqa.yaml\nfilter_list:\n"
        "  - {name: official, filter: [{function: custom, filter_fn: !function logged.letter }]}"
    )

    def read_without_the_data(seen):
        (captionqa / "questions.jsonl").unlink(missing_ok=True)
        return read_colors(seen)

    model, captions = {"model": ScriptedLM(name_colors)}, {"captions": captionqa / "captions.json"}
    given = {"data": captionqa, "include_path": mine, "output_path": tmp_path / "run"}
    reader = ScriptedLM(read_without_the_data)
    result = tellback.run("logged", reader=reader, **given, **(model if captioning else captions))
    assert result["metrics"]["acc,official"] == 1
    assert list(Counter(log.read_text().split()).values()) == [1] * 6
    assert (tmp_path / "run/report.html").read_text().count("image/webp") == 3


def test_a_run_never_looks_at_the_stack(encqa, monkeypatch):
    without_stack = SimpleNamespace(currentframe=lambda: pytest.fail("looked at the stack"))
    monkeypatch.setattr(guards, "inspect", without_stack)
    assert tellback.run("encqa", model=ScriptedLM(), data=encqa)["n"] == 6


def test_a_tasks_name_stands_for_its_benchmark(encqa):
    results = tellback.run("encqa,encqa_blind", model=ScriptedLM(), data=encqa)
    assert [result["task"] for result in results] == ["encqa", "encqa_blind"]
