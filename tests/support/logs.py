"""Logs of tasks that are not tellback's: lmms-eval's stored ones, and lm-eval's, freshly run."""

import json
import shutil

import yaml
from lm_eval.api.registry import model_registry

from support import REPOSITORY, write_lines
from support.models import ScriptedLM
from support.stand_ins import run_lm_eval

LMMS_EVAL = REPOSITORY / "tests/logs/lmms-eval"
YES, NO = "org/says-yes", "org/says-no"


def copy_lmms_logs(tmp_path):
    return shutil.copytree(LMMS_EVAL, tmp_path / "lmms")


def copy_lmms_log_as(model_args, folder):
    shutil.copytree(LMMS_EVAL / "org__says-yes", folder)
    (results,) = folder.glob("*_results.json")
    edit_json(results, lambda content: content["config"].update(model_args=model_args))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def write_task(folder, name, rows, **keys):
    """A plain lm-eval task, in which a reply must equal the row's `answer`."""
    folder.mkdir(exist_ok=True)
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(write_lines(folder / f"{name}.jsonl", rows))}
        },
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["\n"]},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        "metadata": {"version": 1},
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | keys))
    return folder


def number_questions(count, start=0):
    """Each question is its own number, and its right answer is "right"."""
    return [{"question": str(n), "answer": "right"} for n in range(start, start + count)]


def answer_below(limit):
    return lambda seen: "right" if int(seen.text.split()[-1]) < limit else "wrong"


def log_with_lm_eval(monkeypatch, tasks, names, model_args, script, output, *flags):
    class Model(ScriptedLM):
        def __init__(self, **_):
            super().__init__(script)

    monkeypatch.setitem(model_registry._objs, "hf", Model)
    run_lm_eval(
        monkeypatch,
        *("--model", "hf", "--model_args", model_args, "--tasks", names, "--include_path", tasks),
        *("--log_samples", "--output_path", output, *flags),
    )
    return output


def get_cells(board, key):
    """The cells of the column with this key, by row."""
    index = [column["key"] for column in board["columns"]].index(key)
    return {row["run"]: row["cells"][index] for row in board["rows"]}


def get_values(board, key):
    return {run: cell and cell["value"] for run, cell in get_cells(board, key).items()}
