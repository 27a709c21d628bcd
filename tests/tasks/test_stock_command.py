"""The stock `lm_eval` command as a way in."""

import json
from pathlib import Path

import pytest
from lm_eval import evaluator
from lm_eval.tasks import TaskManager

import tellback
from support import REPOSITORY, read_lines
from support.data import answer_anything, name_colors
from support.models import ScriptedLM, load_tasks, stock
from support.stand_ins import replace_back_ends, run_lm_eval
from tellback import InputError


@pytest.fixture
def lm_eval(monkeypatch, tmp_path, suite):
    """Runs the command, and returns its results file and the requests that it sent."""
    monkeypatch.chdir(tmp_path)

    def run(tasks, options, *more, name="org/vlm", out="out", script=answer_anything):
        seen = replace_back_ends(monkeypatch, script)
        run_lm_eval(
            monkeypatch,
            *("--include_path", tellback.path(), "--tasks", tasks, "--apply_chat_template"),
            *("--model_args", f"pretrained={name}", "--log_samples", "--output_path", out),
            *(("--metadata", json.dumps({"tellback": options})) if options else ()),
            *more,
        )
        return json.loads(max(Path(out).rglob("results_*.json")).read_text()), seen

    return run


def by_benchmark(suite):
    return {name: {"data": str(path)} for name, path in suite.items()}


def test_two_tags_run_the_whole_suite_and_name_the_captioner(lm_eval, suite):
    seeing, _ = lm_eval("tellback_vision", by_benchmark(suite))
    assert set(seeing["results"]) == {"captionqa_caption", "crai", "encqa", "video_caption"}
    assert seeing["results"]["encqa"]["acc,official"] == pytest.approx(2 / 6)
    assert seeing["results"]["crai"]["spearman,flexible"] == 1
    options = by_benchmark(suite) | {"captions": "out"}
    read, _ = lm_eval("tellback_reader", options, name="org/reader", out="read")
    assert read["results"]["captionqa"]["score,official"] == 1
    assert read["results"]["video_fidelity"]["fidelity,flexible"] == 1
    assert "captions by org/vlm" in read["results"]["captionqa"]["alias"]
    assert "_stderr_stderr" not in json.dumps([seeing, read])
    page = tellback.report("out", "read", output_path="page.html").read_text()
    assert (page.count('class="task"'), page.count("<title>tellback: org/vlm</title>")) == (4, 1)


def test_one_readers_folder_keeps_its_captioners_apart(lm_eval, suite):
    data = {"data": str(suite["captionqa"])}
    for name, script in {"good": name_colors, "poor": lambda _: "red"}.items():
        lm_eval("captionqa_caption", data, name=name, out=f"made/{name}", script=script)
        lm_eval("captionqa", data | {"captions": f"made/{name}"}, name="reader", out="read")
    (pair,) = tellback.compare("read")["pairs"]
    assert (pair["a"], pair["b"], pair["diff"]) == ("good", "poor", pytest.approx(-2 / 3))
    with pytest.raises(InputError, match=r"several.*made/good.*made/poor"):
        load_tasks(["captionqa"], {"tellback": data | {"captions": "made"}})
    with pytest.raises(InputError, match="no finished captions"):
        load_tasks(["captionqa"], {"tellback": data | {"captions": "read"}})
    result = tellback.run("captionqa", reader=ScriptedLM(), captions="made/poor", **data)
    assert result["model"] == "poor"


def test_a_run_folders_captions_bring_their_captioner_and_prompt(lm_eval, suite):
    data = {"data": str(suite["captionqa"])}
    for prompt in ("short", "long"):
        tellback.run(
            "captionqa_caption",
            model=ScriptedLM(name_colors),
            model_args=f"model=vlm-{prompt}",
            options=data | {"prompt": prompt},
            output_path=prompt,
        )
        read, _ = lm_eval("captionqa", data | {"captions": prompt}, out=f"read/{prompt}")
        assert read["results"]["captionqa"]["score,official"] == 1
    with pytest.raises(InputError, match=r"vlm-long.*vlm-short.*caption prompt \(long"):
        tellback.compare("read")


def test_the_headline_is_the_tables_first_row(lm_eval, suite, capsys):
    lm_eval("crai", by_benchmark(suite))
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|crai")]
    cells = [cell.strip() for cell in row.split("|")]
    assert (cells[1], cells[5], float(cells[7])) == (
        "crai [headline: spearman,flexible]",
        "spearman",
        1,
    )


@pytest.mark.parametrize("first", ["- task: encqa", "- encqa"])
@pytest.mark.parametrize("on_the_command_line", [False, True])
def test_a_group_file_gives_each_task_its_options(lm_eval, suite, first, on_the_command_line):
    charts = {"encqa": {"data": str(suite["encqa"])}}
    own = {"tellback": {"data": str(suite["crai"]), "culture": "Omani"}}
    shared = {"version": 9} | ({} if on_the_command_line else {"tellback": charts})
    Path("mine.yaml").write_text(
        f"group: mine\nmetadata: {json.dumps(shared)}\n"
        f"task:\n{first}\n- task: crai\n  metadata: {json.dumps(own)}\n"
    )
    results, seen = lm_eval("mine.yaml", charts if on_the_command_line else None)
    assert [results["versions"][task] for task in ("encqa", "crai")] == [4, 4]
    assert results["results"]["encqa"]["acc,official"] == pytest.approx(2 / 6)
    assert sum("Omani" in request.text for request in seen) == 6


def test_a_registered_group_keeps_its_options_beside_the_commands(suite, tmp_path):
    member = {"task": "crai", "metadata": {"tellback": {"data": str(suite["crai"])}}}
    (tmp_path / "mine.yaml").write_text(json.dumps({"group": "mine", "task": [member]}))
    given = {"tellback": {"crai": {"split": "train"}}}
    manager = TaskManager(None, [tellback.path(), tmp_path], False, given)
    assert manager.load(["mine"])["tasks"]["crai"].eval_docs[0]["id"] == "img_007_v1"


def test_options_for_an_unknown_benchmark_are_refused(suite):
    with pytest.raises(InputError, match=r"'encq'.*'encqa'"):
        load_tasks(["encqa"], {"tellback": {"encq": {"data": str(suite["encqa"])}}})


def test_a_misspelt_generation_setting_is_refused(encqa):
    with pytest.raises(InputError, match="'max_gen_toks'"):
        stock("encqa", ScriptedLM(), {"data": str(encqa)}, gen_kwargs={"max_gen_tok": 9})


def test_a_harness_that_hides_its_stack_draws_a_warning(encqa, monkeypatch, caplog):
    monkeypatch.setattr(evaluator, "__name__", "lm_eval.renamed_in_a_later_version")
    metrics, _ = stock("encqa", ScriptedLM(answer_anything), {"data": str(encqa)})
    assert metrics["acc,official"] == pytest.approx(2 / 6)
    assert "cannot check" in caplog.text


def test_an_outside_benchmark_needs_only_its_own_folder(lm_eval):
    folder = REPOSITORY / "examples/benchmarks"
    results, seen = lm_eval("counting", None, "--include_path", folder, script=lambda _: "0")
    assert seen[0].text == "<image>How many circles are in this image? Answer with a number."
    assert results["results"]["counting"]["error,flexible"] == (37 + 31) / 16
    with pytest.raises(InputError, match=r"'counting'.*add --include_path"):
        tellback.report("out", output_path="page.html")
    assert "4.250" in tellback.report("out", output_path="a.html", include_path=folder).read_text()


def test_weights_and_biases_gets_every_tasks_samples(lm_eval, suite, tmp_path, offline_wandb):
    options, expected = by_benchmark(suite), {}
    for tasks in ("tellback_vision,encqa_cot,crai_dimensions", "tellback_reader,encqa_blind"):
        lm_eval(tasks, options, "--wandb_args", "project=test")
        for name in ("captionqa", "video"):
            options[name]["captions"] = "out"
    for samples in (tmp_path / "out").rglob("samples_*.jsonl"):
        rows = read_lines(samples)
        expected[rows[0]["doc"]["tellback"]["task"]] = rows
    assert len(expected) == 9
    for task, rows in expected.items():
        (path,) = tmp_path.glob(f"wandb/offline-run-*/files/media/table/{task}_eval_results_*")
        table, metric = json.loads(path.read_text()), rows[0]["metrics"][0]
        column = table["columns"].index(metric)
        assert [row[column] for row in table["data"]] == [row[metric] for row in rows], task
