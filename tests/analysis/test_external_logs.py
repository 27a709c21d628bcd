"""Tables of other tools' tasks. tests/logs/README.md describes the logs of lmms-eval."""

import json
import math
import random
import shutil
from functools import partial

import datasets
import pytest
import yaml
from pytest import approx
from scipy import stats

import tellback
from support import read_lines, write_lines
from support.data import png
from support.logs import (
    LMMS_EVAL,
    NO,
    YES,
    answer_below,
    copy_lmms_logs,
    edit_json,
    get_cells,
    get_values,
    log_with_lm_eval,
    number_questions,
    write_task,
)
from support.models import ScriptedLM
from tellback import InputError

COUNT = "count lm-eval exact_match"


@pytest.fixture
def log(monkeypatch, tmp_path):
    """Runs lm-eval on the tasks in `tasks`, which start with one called `count`."""
    tasks = write_task(tmp_path / "tasks", "count", number_questions(40))

    def run(model_args, script, names="count", output="logs", flags=()):
        output = tmp_path / output
        return log_with_lm_eval(monkeypatch, tasks, names, model_args, script, output, *flags)

    run.tasks = tasks
    return run


def one_file(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def list_footnotes(board, key, run):
    column = next(column for column in board["columns"] if column["key"] == key)
    marks = column["footnotes"] + get_cells(board, key)[run]["footnotes"]
    return " ".join(board["footnotes"][mark] for mark in marks)


def test_every_figure_is_the_one_that_lmms_eval_reported():
    for name in (YES, NO):
        results = json.loads(one_file(LMMS_EVAL, f"*{name[4:]}/*_results.json").read_text())
        reported = {
            f"{task}.{key}": value
            for task in ("presence", "filtered", "both_halves")
            for key, value in results["results"][task].items()
            if isinstance(value, int | float) and "_stderr" not in key
        }
        assert len(reported) == 8
        for column, figure in reported.items():
            board = tellback.table(LMMS_EVAL, columns=column)
            (shown,) = board["columns"]
            scale = 100 if "percent" in column else 1
            assert get_values(board, shown["key"])[name] * scale == approx(figure, abs=1e-12)


def test_only_a_mean_of_the_logged_values_is_tested():
    columns = "accuracy,first_half,percent,precision,points"
    board = tellback.table(LMMS_EVAL, columns=columns)
    cells = dict(zip(columns.split(","), board["rows"][1]["cells"], strict=True))
    assert board["rows"][1]["run"] == YES
    assert {name: (cell["text"], cell["untested"]) for name, cell in cells.items()} == {
        "accuracy": ("33.3 ± 14.2", False),  # as lmms-eval's own Stderr_CLT
        "first_half": ("75.0 ± 25.0", False),
        "percent": ("33.3 ± 14.2", False),
        "precision": ("33.3", True),  # for this model it equals the accuracy, by chance
        "points": ("4.000", True),
    }
    assert "Untested" in list_footnotes(board, "presence lmms-eval precision", YES)
    assert "Untested" not in list_footnotes(board, "presence lmms-eval accuracy", YES)
    alone = tellback.table(LMMS_EVAL / "org__says-yes", columns="precision")
    assert alone["rows"][0]["cells"][0]["untested"]


def test_an_untested_figure_is_never_clearly_ahead():
    comparison = tellback.compare(LMMS_EVAL, metric="points")
    (pair,) = comparison["pairs"]
    assert (pair["diff"], pair["p"], pair["ci95"]) == (4 - 8, None, None)
    assert "cannot be tested" in comparison["verdict"]
    assert "cannot be tested" in comparison["table"]["verdict"]
    assert all("Untested" in score["footnotes"][-1] for score in comparison["scores"])


def test_the_headline_is_the_first_metric_that_covers_every_item():
    keys = [column["key"] for column in tellback.table(LMMS_EVAL)["columns"]]
    assert keys == [
        "both_halves lmms-eval acc",
        "filtered lmms-eval acc",
        "presence lmms-eval accuracy",
    ]


def test_items_are_clustered_by_image_where_the_log_names_it():
    board = tellback.table(LMMS_EVAL)
    # The four images have 3, 1, 0 and 0 right answers of 3.
    expected = stats.sem([1, 1 / 3, 0, 0])
    assert get_cells(board, "filtered lmms-eval acc")[YES]["stderr"] == approx(expected)
    assert "share an image" not in list_footnotes(board, "filtered lmms-eval acc", YES)
    assert "share an image" in list_footnotes(board, "presence lmms-eval accuracy", YES)


def test_items_pair_whatever_their_order_in_the_file(tmp_path):
    logs = copy_lmms_logs(tmp_path)
    samples = one_file(logs, "*yes/*_presence.jsonl")
    write_lines(samples, read_lines(samples)[::-1])
    pair = tellback.compare(logs, metric="accuracy")["pairs"][0]
    # One model is right on 4 items and the other on the other 8.
    assert (pair["n"], pair["diff"]) == (12, approx(-1 / 3))
    assert pair["p"] == approx(stats.binomtest(4, 12).pvalue)


def test_a_models_own_wording_around_the_questions_is_only_a_footnote(tmp_path):
    logs = copy_lmms_logs(tmp_path)
    samples = one_file(logs, "*yes/*_presence.jsonl")
    samples.write_text(samples.read_text().replace(" Say yes or no.", " Answer:"))
    edit_json(
        one_file(logs, "*yes/*_results.json"),
        lambda c: c["configs"]["presence"]["lmms_eval_specific_kwargs"].update(
            post_prompt=" Answer:"
        ),
    )
    board = tellback.table(logs)
    assert "post_prompt at ' Answer:'" in list_footnotes(board, "presence lmms-eval accuracy", YES)


@pytest.mark.parametrize(
    ("pattern", "old", "new", "message"),
    [
        ("*_presence.jsonl", "Is there a dog?", "Is there a fox?", "differ in data"),
        ("*_filtered.jsonl", "3.png", "4.png", "differ in data"),
        ("*_results.json", '"version": 1.0', '"version": 2.0', r"version \(1.0 against 2.0"),
        ("*_results.json", '"num_fewshot": 0', '"num_fewshot": 5', "num_fewshot"),
    ],
)
def test_unlike_runs_are_refused(tmp_path, pattern, old, new, message):
    file = one_file(logs := copy_lmms_logs(tmp_path), f"*yes/{pattern}")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        tellback.table(logs)
    assert "not made alike" in " ".join(
        tellback.table(logs, allow_different=True)["footnotes"].values()
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "ends early"),
        (lambda lines: [], "ends early"),
        (lambda lines: lines * 2, "line 13.*twice"),
        (lambda lines: [*lines[:-1], lines[-1][:30]], "line 12.*JSON"),
        (lambda lines: ["[]"], "no doc_id"),
    ],
)
def test_a_damaged_samples_file_is_refused(tmp_path, damage, message):
    samples = one_file(logs := copy_lmms_logs(tmp_path), "*yes/*_presence.jsonl")
    samples.write_text("\n".join(damage(samples.read_text().splitlines())))
    with pytest.raises(InputError, match=message):
        tellback.table(logs)


def test_missing_files_are_named(tmp_path, caplog):
    logs = copy_lmms_logs(tmp_path)
    one_file(logs, "*yes/*_presence.jsonl").unlink()
    assert get_values(tellback.table(logs), "presence lmms-eval accuracy")[YES] is None
    assert "no samples file for presence" in caplog.text
    one_file(logs, "*no/*_results.json").unlink()
    with pytest.raises(InputError, match="no results file"):
        tellback.table(one_file(logs, "*no/*_presence.jsonl"))


def test_a_file_stands_for_its_own_tasks():
    def list_titles(pattern):
        return [c["title"] for c in tellback.table(one_file(LMMS_EVAL, pattern))["columns"]]

    assert list_titles("*yes/*_first_half.jsonl") == ["first_half (lmms-eval)"]
    assert len(list_titles("*yes/*_results.json")) == 3


def test_failed_requests_that_were_scored_are_a_warning(tmp_path):
    samples = one_file(logs := copy_lmms_logs(tmp_path), "*yes/*_presence.jsonl")
    rows = read_lines(samples)
    rows[-1]["filtered_resps"] = "[LMMS_EVAL_REQUEST_FAILED after 5 retries]"
    write_lines(samples, rows)
    assert any("WARNING: 1 of 12 requests failed" in note for note in tellback.table(logs)["notes"])


def test_items_has_each_logged_value_and_reply(cli, tmp_path):
    cli("items", LMMS_EVAL, "--output_path", tmp_path / "items.jsonl")
    rows = [row for row in read_lines(tmp_path / "items.jsonl") if row["benchmark"] == "presence"]
    yes, no = ([row for row in rows if row["checkpoint"] == name] for name in (YES, NO))
    assert [row["accuracy"] for row in yes] == [1, 1, 1, 0, 1, *[0] * 7]
    assert [row["id"] for row in yes] == [row["id"] for row in no]
    assert len({row["id"] for row in yes}) == 12
    expected = {"doc_id": 4, "question": "Is there a dog?", "target": "yes", "reply": "no"}
    assert expected.items() <= no[4].items()
    assert (no[4]["category"], no[4]["precision"]) == ("second", None)


def test_a_report_shows_them(tmp_path):
    page = tellback.report(LMMS_EVAL, output_path=tmp_path / "r.html", columns="headline,average")
    assert "Is there a cup?" in page.read_text()
    assert "The unweighted mean of 3 columns" in page.read_text()


def test_lm_evals_figures_get_paired_tests(log, cli):
    log("pretrained=org/a", answer_below(10))
    logs = log("pretrained=org/b", answer_below(18))
    comparison = json.loads(cli("compare", logs, "--json").stdout)
    assert get_values(comparison["table"], COUNT) == {"org/a": 0.25, "org/b": 0.45}
    reported = json.loads(one_file(logs, "org__a/results_*").read_text())["results"]["count"]
    stderr = get_cells(comparison["table"], COUNT)["org/a"]["stderr"]
    assert stderr == approx(reported["exact_match_stderr,none"])
    (pair,) = comparison["pairs"]
    assert (pair["diff"], pair["p"]) == (approx(0.2), approx(2 / 2**8))


def test_a_figure_that_its_items_contradict_is_untested_in_that_row_only(log):
    for name, limit in {"a": 10, "b": 30, "c": 1}.items():
        logs = log(f"pretrained=org/{name}", answer_below(limit))
    edit_json(
        one_file(logs, "org__a/results_*"),
        lambda content: content["results"]["count"].update({"exact_match,none": 0.3}),
    )
    board = tellback.table(logs)
    cells = get_cells(board, COUNT)
    assert [(c["value"], c["untested"]) for c in cells.values()] == [
        (0.3, True),
        (0.75, False),
        (0.025, False),
    ]
    assert "clearly" not in board["verdict"]


def test_a_reordered_set_is_paired_by_content(log):
    log("pretrained=org/a", answer_below(10))
    write_task(log.tasks, "count", random.Random(0).sample(number_questions(40), 40))
    (pair,) = tellback.compare(log("pretrained=org/b", answer_below(18)))["pairs"]
    assert pair["p"] == approx(2 / 2**8)


def test_a_subset_is_refused_or_compared_on_the_shared_items(log):
    log("pretrained=org/a", answer_below(10))
    logs = log("pretrained=org/b", answer_below(5), flags=("--limit", 20))
    with pytest.raises(InputError, match=r"20 item\(s\)"):
        tellback.table(logs)
    board = tellback.table(logs, allow_different=True)
    assert get_values(board, COUNT) == {"org/a": 0.5, "org/b": 0.25}
    assert "20 of the 40" in list_footnotes(board, COUNT, "org/b")


def test_untested_figures_on_different_items_are_not_ranked(log):
    metric = {"metric": "exact_match", "aggregation": "median", "higher_is_better": True}
    write_task(log.tasks, "count", number_questions(40), metric_list=[metric])
    log("pretrained=org/a", answer_below(10))
    logs = log("pretrained=org/b", answer_below(3), flags=("--limit", 20))
    edit_json(
        one_file(logs, "org__b/results_*"),
        lambda content: content["results"]["count"].update({"exact_match,none": 1.0}),
    )
    board = tellback.table(logs, allow_different=True)
    cells = get_cells(board, COUNT).values()
    assert [(c["n"], c["untested"], c["best"]) for c in cells] == [
        (40, True, False),
        (20, True, False),
    ]
    assert "all of its own run's items" in list_footnotes(board, COUNT, "org/a")


def test_an_error_between_0_and_1_keeps_its_scale(log):
    metric = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": False}
    write_task(log.tasks, "count", number_questions(40), metric_list=[metric])
    board = tellback.table(log("pretrained=org/a", answer_below(10)))
    assert get_cells(board, COUNT)["org/a"]["text"].startswith("0.250 ±")


def test_a_later_run_with_other_arguments_is_a_footnote(log):
    log("pretrained=org/a", answer_below(4))
    board = tellback.table(log("pretrained=org/a,load_in_4bit=True", answer_below(8)))
    assert get_values(board, COUNT) == {"org/a": 0.2}
    assert "differ in load_in_4bit" in list_footnotes(board, COUNT, "org/a")


def test_an_item_without_a_question_field_shows_its_prompt(log):
    write_task(log.tasks, "count", [{"q": "7", "answer": "right"}], doc_to_text="Is it {{q}}")
    (item,) = tellback.items(log("pretrained=org/a", answer_below(10)))
    assert item["question"] == "Is it 7"


def test_another_prompt_is_refused(log):
    log("pretrained=org/a", answer_below(10))
    write_task(log.tasks, "count", number_questions(40), doc_to_text="Say it. {{question}}")
    with pytest.raises(InputError, match="differ in prompts"):
        tellback.table(log("pretrained=org/b", answer_below(10)))


def test_lm_evals_images_pair_and_cluster_although_its_hashes_differ(log, tmp_path):
    images = [{"bytes": png((n // 4 * 20, 0, 0)), "path": None} for n in range(40)]
    rows = [row | {"image": image} for row, image in zip(number_questions(40), images, strict=True)]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.to_parquet(parquet := tmp_path / "images.parquet")
    source = {"dataset_path": "parquet", "dataset_kwargs": {"data_files": {"test": str(parquet)}}}
    write_task(log.tasks, "count", [], doc_to_image=["image"], **source)
    log("pretrained=org/a", answer_below(8))
    logs = log("pretrained=org/b", answer_below(20))
    a, b = ([row["doc_hash"] for row in read_lines(path)] for path in logs.glob("*/samples_*"))
    assert a != b
    (pair,) = tellback.compare(logs)["pairs"]
    assert (pair["n"], pair["clusters"], pair["p"]) == (40, 10, approx(2 / 2**3))


@pytest.mark.parametrize(("by_size", "value"), [(True, 15 / 50), (False, (10 / 40 + 5 / 10) / 2)])
def test_a_group_is_one_column_and_its_tasks_are_a_group_of_columns(log, by_size, value):
    write_task(log.tasks, "short", number_questions(10, 5))
    metric = {"metric": "exact_match", "weight_by_size": by_size}
    group = {"group": "both", "task": ["count", "short"], "aggregate_metric_list": [metric]}
    (log.tasks / "both.yaml").write_text(yaml.safe_dump(group))
    logs = log("pretrained=org/a", answer_below(10), names="both")
    (cell,) = tellback.table(logs)["rows"][0]["cells"]
    assert (cell["value"], cell["untested"]) == (approx(value), not by_size)
    cells = tellback.table(logs, columns="subtask,average")["rows"][0]["cells"]
    assert [cell["value"] for cell in cells] == [0.25, 0.5, 0.375]
    assert all(cell["stderr"] for cell in cells)


def test_each_filter_and_direction_is_kept(log):
    filters = [
        {"name": "plain", "filter": [{"function": "take_first"}]},
        {"name": "lower", "filter": [{"function": "lowercase"}, {"function": "take_first"}]},
    ]
    metric = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": False}
    write_task(log.tasks, "count", number_questions(40), filter_list=filters, metric_list=[metric])
    log("pretrained=org/a", lambda _: "RIGHT")
    logs = log("pretrained=org/b", answer_below(10))
    board = tellback.table(logs, columns="headline,exact_match,lower")
    assert [(c["value"], c["best"]) for c in board["rows"][0]["cells"]] == [(0, True), (1, False)]


def test_the_latest_run_in_a_folder_counts_but_revisions_stay_apart(log, caplog):
    log("pretrained=org/a", answer_below(4))
    log("pretrained=org/a", answer_below(8))
    log("pretrained=org/a,revision=step100", answer_below(12))
    logs = log("pretrained=org/a,lora_local_path=out/lora", answer_below(16))
    expected = {"org/a": 0.2, "org/a@step100": 0.3, "out/lora": 0.4}
    assert get_values(tellback.table(logs), COUNT) == expected
    assert caplog.text.count("later run") == 1


def test_one_task_in_two_folders_gets_two_rows(log):
    folders = [log("pretrained=org/a", answer_below(8), output=name) for name in ("old", "new")]
    assert list(get_values(tellback.table(folders), COUNT)) == ["org/a (old)", "org/a (new)"]


@pytest.fixture
def sweep(encqa, tmp_path, monkeypatch):
    """A sweep over two folders of weights, with EncQA."""
    monkeypatch.chdir(tmp_path)
    paths = [f"out/checkpoint-{step}" for step in (1, 2)]
    for path in paths:
        (tmp_path / path).mkdir(parents=True)
    models = {"model": [ScriptedLM(), ScriptedLM()], "model_args": [f"model={p}" for p in paths]}
    tellback.run("encqa", data=encqa, output_path="runs/sweep", report=False, **models)
    return tmp_path / "runs/sweep"


def count_filled(board):
    return {row["run"]: sum(map(bool, row["cells"])) for row in board["rows"]}


def test_a_checkpoint_has_one_row_however_its_path_is_spelt(sweep, log, tmp_path, monkeypatch):
    log("pretrained=./out/checkpoint-1/", answer_below(4), output="runs/lm-eval")
    log(f"pretrained={tmp_path}/out/checkpoint-2", answer_below(8), output="runs/lm-eval")
    log("pretrained=/elsewhere/out/checkpoint-2", answer_below(12), output="runs/lm-eval")
    monkeypatch.chdir(sweep)
    board = tellback.table(sweep, tmp_path / "runs/lm-eval", columns="headline")
    expected = {"checkpoint-1": 0.1, "checkpoint-2": 0.2, "/elsewhere/out/checkpoint-2": 0.3}
    assert get_values(board, COUNT) == expected
    assert list(count_filled(board).values()) == [2, 2, 1]
    shutil.move(tmp_path / "runs/lm-eval", sweep)
    assert get_values(tellback.table(sweep, columns="headline"), COUNT) == expected


def test_a_hub_name_matches_its_folder_in_the_cache(log):
    logs = log("pretrained=/cache/hub/models--org--says-yes/snapshots/0123abcd", answer_below(4))
    assert count_filled(tellback.table(LMMS_EVAL, logs)) == {NO: 3, YES: 4}


def test_the_user_names_the_rows_that_do_not_match(sweep, cli):
    table = partial(cli, "table", sweep, LMMS_EVAL, "--columns", "headline", "--json")
    renames = [f"{YES}=checkpoint-1", f"{LMMS_EVAL / 'org__says-no'}=Ours", "checkpoint-2=Ours"]
    done = table(*(word for rename in renames for word in ("--rename", rename)))
    assert count_filled(json.loads(done.stdout)) == {"checkpoint-1": 4, "Ours": 4}
    for rename, message in {f"{YES}={NO}": "two results", "says=a": YES, "a": "OLD=NEW"}.items():
        done = table("--rename", rename)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_a_key_in_the_logged_arguments_is_never_shown(log):
    log("pretrained=org/a,api_key=sk-first-0123456789", answer_below(4))
    logs = log("pretrained=org/b,extra=sk-second-0123456789", answer_below(8))
    assert "0123456789" not in json.dumps(tellback.compare(logs))


def test_a_value_that_is_not_a_number_is_left_out(log):
    logs = log("pretrained=org/a", answer_below(10))
    rows = read_lines(samples := one_file(logs, "*/samples_*"))
    write_lines(samples, [r | {"exact_match": math.nan} if r["doc_id"] >= 20 else r for r in rows])
    edit_json(
        one_file(logs, "*/results_*"),
        lambda content: content["results"]["count"].update({"exact_match,none": 0.5}),
    )
    cell = get_cells(tellback.table(logs), COUNT)["org/a"]
    assert (cell["value"], cell["n"], cell["untested"]) == (0.5, 20, False)
