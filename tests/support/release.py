"""What a release promises: the names in its docs, its JSON keys and its run folders.

To record them, run `python -m support.release FOLDER` in the `tests` of that release's checkout.
With `--folders`, only the run folders are kept, as the fixture of a new format.
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import typer

import tellback
from support import REPOSITORY, claims, racing, rated, read_lines
from support.data import answer_anything, encqa_rows, write_encqa, write_suite
from support.models import ScriptedLM
from tellback import training
from tellback.cli import app
from tellback.results.folder import read_folder
from tellback.results.outputs import load_samples
from tellback.results.scored import Scored
from tellback.results.stored_items import write_items
from tellback.tasks import benchmark as benchmark_module
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.registry import Registry

_CONTROLS = {"blind": True, "direct": True}
# The stored run folders, and the arguments that made them. Paths start at the release's folder.
RUNS = {
    "captionqa": {"data": "data/captionqa", "options": {"prompt": "long", **_CONTROLS}},
    "encqa": {"data": "data/encqa.parquet", "task": "encqa,encqa_cot,encqa_blind", "limit": 2},
    "crai": {"data": "data/crai", "task": "crai,crai_dimensions", "calibrate": True, "limit": 2},
    "video": {"data": "data/video", "gen_kwargs": "temperature=0.7,top_p=0.9", "seed": 7}
    | {"options": {"abstention": True, **_CONTROLS}},
}


def answer_with_controls(seen):
    """The reader always guesses A, and the model always picks B when it looks."""
    if "Caption:\n\n" in seen.text:
        return "A"
    return "B" if "Answer with the letter" in seen.text else answer_anything(seen)


def scripted(script=answer_with_controls, name="first"):
    return {
        "model": ScriptedLM(script),
        "model_args": f"model={name}",
        "reader": ScriptedLM(script),
        "reader_args": "model=reader",
    }


def run(benchmark, models, runs=RUNS):
    return tellback.run(benchmark, output_path=benchmark, report=False, **runs[benchmark], **models)


def sweep(script=answer_with_controls, poorer=lambda seen: "green" if seen.colors else "A"):
    """The second checkpoint calls every picture green. The reader's end marker is part of the
    keys of its replies."""
    return tellback.run(
        ["captionqa", "encqa"],
        model=[ScriptedLM(script), ScriptedLM(poorer)],
        model_args=["model=step-10", "model=step-20"],
        reader=ScriptedLM(script),
        reader_args="model=reader,think_end_token=</done>",
        data={"captionqa": "data/captionqa", "encqa": "data/encqa.parquet"},
        options={"blind": True},
        output_path="sweep",
        report=False,
    )


def race(script=None):
    """Two of three checkpoints run to the end, and the third stops after the first round."""
    field = racing.Field({"good": 0.95, "near": 0.9, "poor": 0.05}, "data/race", "race")
    for model in [*field.models.values(), field.reader] if script else []:
        model.script = script
    return field.run(race=True)


def chain(script=None):
    """The model captions, the reader lists each caption's claims, and then it checks them."""
    models = claims.models(script, script or claims.read)
    given = {"data": "data/claims/claims.jsonl", "options": {"word_limits": [6]}}
    return tellback.run("claims", output_path="chain", report=False, **given, **models)


def calibrated_scores():
    given = {"calibrate": True, "covariate": "generator", "output_path": "ratings"}
    return rated.score("data/ratings.csv", flags=given, cluster="text")


def audit(script=answer_with_controls):
    """Leaves its blind score in the folder, as a control of the run that follows."""
    reader = {"reader": ScriptedLM(script), "reader_args": "model=reader"}
    given = {"data": "data/captionqa", "output_path": "audited", **reader}
    tellback.audit_questions(**given)
    return tellback.run("captionqa", captions="data/captionqa/captions.json", report=False, **given)


def run_two_sets(script=answer_anything):
    """One command runs a first data set, and a later one adds a second."""
    given = {"output_path": "sets", "report": False, **scripted(script)}
    return [
        tellback.run("encqa", data=f"data/{name}.parquet", **given) for name in ("encqa", "few")
    ]


FURTHER_RUNS = {"race": race, "chain": chain, "ratings": calibrated_scores, "audited": audit}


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
    functions |= {f"training.{name}": getattr(training, name) for name in training.__all__}
    functions["CaptionScorer.score"] = tellback.CaptionScorer.score
    return {
        name: [
            [parameter.name, parameter.kind.name, repr(parameter.default)]
            for parameter in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
        if not (isinstance(function, type) and issubclass(function, dict | Exception))
    }


def documented_names():
    """The modules, classes and functions that the docs and the examples import or name."""
    patterns = ("README.md", "docs/*.md", "tasks/*/README.md", "examples/**/*.py")
    text = "".join(path.read_text() for own in patterns for path in REPOSITORY.glob(own))
    names = set(re.findall(r"\btellback\.(?:tasks|utils|training|results)(?:\.\w+)+", text))
    for module, imported in re.findall(r"^from (tellback[\w.]*) import (.*)", text, re.M):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    in_prose = {
        "tasks.benchmark": "Scored Table TaskRun ExportFlags Submission Section Plot Findings "
        "ItemView Stage CalibrationFlags FollowUp ReaderTest TaskChoice",
        "tasks.definition": "reading",
        "tasks.documents": "Doc Documents Sample",
        "tasks.metrics": "Metric share per_group",
        "tasks.options": "user_path",
        "results.notes": "warning",
        "results.observed": "Observed.of",
        "utils.answers": "read_choice read_set",
        "utils.numbers": "read_number",
        "utils.plots": "bars intervals interval_row curves scatter heat_map Link",
        "utils.records": "read_rows Row.label Row.text Row.number Row.texts Row.has Row.error",
        "utils.render.cells": "number Unit.SHARE",
        "utils.stats": "RATIO MACRO_MEAN SPEARMAN KENDALL PEARSON COUNT jackknifed",
    }
    names |= {f"tellback.{m}.{name}" for m, listed in in_prose.items() for name in listed.split()}
    return sorted(names)


def hooks():
    """The fields of `Benchmark` that the docs list."""
    page = (REPOSITORY / "docs/hooks.md").read_text()
    return [own.name for own in dataclasses.fields(Benchmark) if f"`{own.name}`" in page]


def record_fields():
    """The fields of the records that hooks get and return, where the docs list them."""
    page = (REPOSITORY / "docs/hooks.md").read_text()
    names = "Section ItemView Findings ReaderTest ExportFlags Submission CalibrationFlags FollowUp"
    return {
        name: [
            field.name
            for field in dataclasses.fields(getattr(benchmark_module, name))
            if re.search(rf"[`( ]{field.name}[`(),]", page)
        ]
        for name in [*names.split(), "TaskChoice"]
    }


def task_options():
    """Each task's options, with their defaults."""
    tasks = [task for own in Registry().benchmarks for task in own.definitions.values()]
    return {task.name: task.options().model_dump() for task in tasks}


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
    whole = {name: given | {"limit": None} for name, given in RUNS.items()}  # with every group
    made = {f"run {name}": run(name, scripted(), whole) for name in RUNS}
    for name in RUNS:
        made[f"{name}/run.json"] = json.loads(Path(name, "run.json").read_text())
    files = made["run captionqa"]["files"]
    made["samples"] = read_lines(files["samples"])
    made["results"] = json.loads(Path(files["results"]).read_text())
    made["replies"] = read_lines("captionqa/replies/captionqa.jsonl")
    made["sweep"] = sweep()
    made["table"] = tellback.table("sweep")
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
        return {path for entry in value or [None] for path in key_paths(entry, f"{above}[]")}
    if not isinstance(value, dict) or not value:
        return {above}
    return {path for key, entry in value.items() for path in key_paths(entry, f"{above}.{key}")}


def write_items_again(path):
    """From its samples, which no longer hold the paths of the machine that made them."""
    for record in read_folder(path).tasks.values():
        scored = Scored.from_samples(
            Registry().find(record.benchmark).get_task(record.task), load_samples(record)
        )
        write_items(record.file("table"), scored, record.samples)


def record(folder, *, with_interface):
    write_suite(folder / "data")
    racing.write_set(folder / "data/race", 40)
    claims.write_claims(folder / "data/claims")
    rated.write_table(folder / "data/ratings.csv", rated.rated_rows())
    write_encqa(folder / "data/few.parquet", encqa_rows()[:4])
    folders = [*RUNS, *FURTHER_RUNS, "sets", "sweep", "scored"]
    scratch = shutil.copytree(folder, folder / "scratch")
    os.environ["TELLBACK_CACHE"] = str(scratch / "cache")
    with chdir(scratch):
        made = outputs()
        for name, make in FURTHER_RUNS.items():
            made[f"run {name}"] = json.loads(json.dumps(make()))
        run_two_sets()
        for name in folders:
            made[f"table {name}"] = tellback.table(name)
    for name in folders:
        shutil.move(scratch / name, folder / name)
        for lock in (folder / name).rglob(".lock"):
            lock.unlink()
        for path in (own for own in (folder / name).rglob("*") if own.is_file()):
            content = path.read_bytes().replace(f"{scratch}/".encode(), b"")
            path.write_bytes(content.replace(str(scratch).encode(), b"."))
    shutil.rmtree(scratch)
    for index in folder.rglob("run.json"):
        write_items_again(index.parent)
    tables = {name: own for name, own in made.items() if name.startswith("table ")}
    (folder / "tables.json").write_text(json.dumps(tables, indent=0) + "\n")
    interface = {
        "flags": flags(),
        "signatures": signatures(),
        "names": documented_names(),
        "hooks": hooks(),
        "fields": record_fields(),
        "options": task_options(),
        "keys": {name: sorted(key_paths(own)) for name, own in made.items() if name not in tables},
    }
    if with_interface:
        (folder / "interface.json").write_text(json.dumps(interface, indent=0) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve(), with_interface="--folders" not in sys.argv)
