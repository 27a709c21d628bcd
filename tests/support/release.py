"""What a release promises: its flags, signatures, JSON keys and run folders.

To record them, run `python -m support.release FOLDER` in `tests` with that release installed.
"""

import inspect
import json
import os
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import typer

import tellback
from support import read_lines
from support.data import answer_anything, write_suite
from support.models import ScriptedLM
from tellback.cli import app

# The stored run folders, and the arguments that made them. Paths start at the release's folder.
RUNS = {
    "captionqa": {"data": "data/captionqa", "options": {"prompt": "long"}},
    "encqa": {"data": "data/encqa.parquet", "task": "encqa,encqa_cot,encqa_blind", "limit": 4},
    "crai": {"data": "data/crai", "task": "crai,crai_dimensions", "calibrate": True, "limit": 4},
    "video": {"data": "data/video", "gen_kwargs": "temperature=0.7,top_p=0.9", "seed": 7}
    | {"options": {"video_input": "frames"}},  # the only way that it had
}


def scripted(script=answer_anything, name="first"):
    return {
        "model": ScriptedLM(script),
        "model_args": f"model={name}",
        "reader": ScriptedLM(script),
        "reader_args": "model=reader",
    }


def run(benchmark, models):
    return tellback.run(benchmark, output_path=benchmark, report=False, **RUNS[benchmark], **models)


def flags(command=None, name="tellback"):
    """Each flag's spelling and its command, with whether it is a switch, repeats or is required."""
    command = command or typer.main.get_command(app)
    found = {
        f"{name} {spelling if spelling.startswith('-') else f'<argument {position}>'}": {
            "switch": getattr(parameter, "is_flag", False),
            "repeats": parameter.multiple or parameter.nargs == -1,
            "required": parameter.required,
        }
        for position, parameter in enumerate(command.params)
        for spelling in [*parameter.opts, *parameter.secondary_opts]
    }
    for own_name, own in getattr(command, "commands", {}).items():
        found |= flags(own, f"{name} {own_name}")
    return found


def signatures():
    functions = {name: getattr(tellback, name) for name in tellback.__all__}
    return {
        name: [
            [parameter.name, parameter.kind.name, repr(parameter.default)]
            for parameter in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
        if inspect.isfunction(function)
    }


def write_a_question(seen):
    if "Write a question" in seen.text:
        return "What color is it?\nAnswer: Red"
    if "Name three" in seen.text:
        return "1. Green\n2. Blue\n3. Gray"
    if "Answer with the letter" in seen.text:
        return next(line[0] for line in seen.text.split("\n") if line[3:] == "Red")
    return "No." if "yes or no" in seen.text else "A"


def outputs():
    """Every command's JSON value and JSON files, made in the working folder from its `data`."""
    made = {f"run {name}": run(name, scripted()) for name in RUNS}
    for name in RUNS:
        made[f"{name}/run.json"] = json.loads(Path(name, "run.json").read_text())
    files = made["run captionqa"]["files"]
    made["samples"] = read_lines(files["samples"])
    made["results"] = json.loads(Path(files["results"]).read_text())
    made["replies"] = read_lines("captionqa/replies/captionqa.jsonl")
    made["sweep"] = tellback.run(
        "encqa",
        model=[ScriptedLM(answer_anything), ScriptedLM()],
        model_args=["model=first", "model=second"],
        data="data/encqa.parquet",
        output_path="sweep",
    )
    made["compare"] = tellback.compare("sweep")
    made["score"] = tellback.score("captionqa", "captionqa", output_path="scored")
    made["items.jsonl"] = read_lines("scored/items.jsonl")
    for name, task in {"captionqa": None, "encqa": "encqa", "crai": "crai"}.items():
        tellback.run(name, data=RUNS[name]["data"], output_path=f"whole/{name}", **scripted())
        made[f"export {name}"] = tellback.export(f"whole/{name}", task=task, output_path="exported")
    judged = {"train": "data/crai/train/gold_human.tsv", "apply": "whole/crai"}
    made["calibrate"] = tellback.calibrate(data="data/crai", output_path="fit.json", **judged)
    made["fit.json"] = json.loads(Path("fit.json").read_text())
    made["charts"] = tellback.charts(output_path="charts.parquet", per_cell=1, cells="shape")
    audited = {"data": "data/captionqa", "captions": "data/captionqa/captions.json"}
    readers = {"reader": ScriptedLM(), "second_reader": ScriptedLM(lambda _: "B")}
    made["audit reader"] = tellback.audit_reader(**readers, **audited)
    made["audit questions"] = tellback.audit_questions(**scripted(lambda _: "B"), **audited)
    writing = {"per_item": 1, "output_path": "written", **scripted(write_a_question)}
    made["questions"] = tellback.questions("data/video", **writing)
    made["questions --dry_run"] = tellback.questions("data/video", dry_run=True)
    made["questions.jsonl"] = read_lines("written/questions.jsonl")
    made["funnel.json"] = json.loads(Path("written/funnel.json").read_text())
    return json.loads(json.dumps(made))


def key_paths(value, above=""):
    if isinstance(value, list):
        return {path for entry in value for path in key_paths(entry, f"{above}[]")}
    if not isinstance(value, dict) or not value:
        return {above}
    return {path for key, entry in value.items() for path in key_paths(entry, f"{above}.{key}")}


def record(folder):
    write_suite(folder / "data")
    scratch = shutil.copytree(folder, folder / "scratch")
    os.environ["TELLBACK_CACHE"] = str(scratch / "cache")
    with chdir(scratch):
        keys = {  # an error's own error was never a result
            name: sorted(path for path in key_paths(value) if "_stderr_stderr" not in path)
            for name, value in outputs().items()
        }
    for name in RUNS:
        shutil.move(scratch / name, folder / name)
        (folder / name / ".lock").unlink(missing_ok=True)
        for path in (folder / name).glob("*.json*"):
            path.write_text(path.read_text().replace(f"{scratch}/", ""))
    shutil.rmtree(scratch)
    interface = {"flags": flags(), "signatures": signatures(), "keys": keys}
    (folder / "interface.json").write_text(json.dumps(interface, indent=0) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
