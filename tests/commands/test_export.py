import csv
import json

import pytest

import tellback
from support import read_lines, sweeps
from support.data import ENCQA_REPLIES, GREEN, answer_charts, name_colors, read_colors
from support.models import ScriptedLM
from support.stand_ins import replace_back_ends, run_lm_eval
from tellback import InputError


def export(benchmark, folder, **settings):
    tellback.run(benchmark, output_path=folder / "run", report=False, **settings)
    return tellback.export(folder / "run", output_path=folder / "out")


def test_captions_and_the_leaderboards_figures(captionqa, tmp_path):
    reader = ScriptedLM(lambda seen: "?" if "Caption:\ngreen" in seen.text else read_colors(seen))
    (table,) = export(
        "captionqa", tmp_path, model=ScriptedLM(name_colors), reader=reader, data=captionqa
    )["tables"]
    assert json.loads((tmp_path / "out/captions.json").read_text()) == json.loads(
        (captionqa / "captions.json").read_text()
    )
    assert [row[1::2] for row in table["rows"][:3]] == [
        ["all", "66.67"],
        ["embodiedai", "100.00"],
        ["natural", "50.00"],
    ]
    assert "unofficial: read by ScriptedLM" in (tmp_path / "out/leaderboard.md").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limit": 2}, "missing: nat_2"),
        ({"model": ScriptedLM(lambda s: "" if s.colors == [GREEN] else "a")}, "empty: nat_2"),
    ],
)
def test_missing_and_empty_captions_are_errors(captionqa, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        export(
            "captionqa",
            tmp_path,
            task="captionqa_caption",
            data=captionqa,
            **{"model": ScriptedLM()} | settings,
        )
    assert not (tmp_path / "out").exists()


def test_results_equal_the_authors_own_file(reference_data, tmp_path):
    folder = reference_data / "captionqa"
    replies = {row["user"]: row["response"] for row in read_lines(folder / "expected.jsonl")}
    export(
        "captionqa",
        tmp_path,
        reader=ScriptedLM(lambda s: replies[s.text]),
        data=folder,
        captions=folder / "captions.json",
    )
    written = json.loads((tmp_path / "out/captionqa_results.json").read_text())
    assert written == json.loads((folder / "qa_results.json").read_text())


def test_encqa_rows_get_a_model_response_column(encqa, tmp_path):
    export("encqa", tmp_path, model=ScriptedLM(answer_charts), data=encqa)
    with (tmp_path / "out/encqa_responses.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [(row["question"], row["model_response"]) for row in rows] == list(ENCQA_REPLIES.items())
    assert (rows[5]["true_label"], rows[5]["answer_type"], "image" in rows[5]) == (
        "['star', 'cross']",
        "set",
        False,
    )


def test_a_sweep_exports_each_benchmarks_leader_or_the_one_named(tmp_path, cli):
    data = sweeps.write_sets(tmp_path / "sets")
    sweeps.sweep({"step-1": 4, "step-2": 20, "step-3": 9}, data, tmp_path / "sweep", report=False)
    done = cli("export", tmp_path / "sweep", "--output_path", tmp_path / "out")
    assert done.stdout.count("This is the leader, step-2;") == 2
    assert json.loads((tmp_path / "out/captions.json").read_text()) == sweeps.captions(20)
    named = tellback.export(tmp_path / "sweep", checkpoint="step-3", output_path=tmp_path / "out")
    assert [exported["checkpoint"] for exported in named] == ["step-3"] * 2
    assert json.loads((tmp_path / "out/captions.json").read_text()) == sweeps.captions(9)
    done = cli("export", tmp_path / "sweep", "--checkpoint", "step-4")
    assert (done.returncode, "step-3" in done.stderr) == (2, True)


def test_the_stock_commands_output_is_exported(tmp_path, monkeypatch):
    data = sweeps.write_sets(tmp_path / "sets")
    looks = sweeps.checkpoint(7)
    replace_back_ends(monkeypatch, lambda seen: looks(seen) if seen.colors else sweeps.read(seen))
    for task, model, options in [
        ("encqa", "hf-multimodal", {"data": data["encqa"]}),
        ("captionqa_caption", "hf-multimodal", {"data": data["captionqa"]}),
        (
            "captionqa",
            "hf",
            {"data": data["captionqa"], "captions": tmp_path / "captionqa_caption"},
        ),
    ]:
        run_lm_eval(
            monkeypatch,
            *("--tasks", task, "--model", model, "--model_args", f"pretrained={tmp_path}"),
            *("--include_path", str(tellback.path()), "--apply_chat_template", "--log_samples"),
            *("--metadata", json.dumps({"tellback": options}, default=str)),
            *("--output_path", str(tmp_path / task)),
        )
        exported = tellback.export(tmp_path / task, output_path=(out := tmp_path / "out" / task))
        assert exported["n"] == (48 if task == "encqa" else 24)
        if task != "encqa":
            assert json.loads((out / "captions.json").read_text()) == sweeps.captions(7)
    assert f"{100 * sweeps.caption_score(7):.2f}" in (out / "leaderboard.md").read_text()
