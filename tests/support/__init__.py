"""Scripted models, a scripted server and small data sets for the tests."""

import json
import subprocess
import sys
from pathlib import Path

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-base"
REPOSITORY = Path(__file__).parents[2]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def command_line(*arguments, module="tellback"):
    return [sys.executable, "-m", module, *map(str, arguments)]


def command(*arguments, module="tellback", **options):
    return subprocess.run(
        command_line(*arguments, module=module), capture_output=True, text=True, **options
    )


def replies_of(result):
    """Each document's first reply, by its id."""
    return {row["doc"]["id"]: row["resps"][0][0] for row in read_lines(result["files"]["samples"])}


def entry_of(folder, task):
    return json.loads((folder / "run.json").read_text())["tasks"][task]
