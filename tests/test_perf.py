"""Every script in perf/ that the docs name runs to its end, on very little work."""

import os
import re
import subprocess
import sys

import pytest

from support import REPOSITORY, claims, tiny

QUICK = "--items 1 --repeats 1 --sizes 4 --trial 2 --reader {reader} --vlm {vlm}"
# Each command, and a pattern of its output. `make gpu-check` runs gpu_check.py.
COMMANDS = {
    f"speed.py reader {{data}} {QUICK}": r"stock .* 50 of 50 the same",
    f"speed.py claims {{data}} {QUICK}": r"stock .* 50 of 50 the same",
    f"speed.py lists {{data}} {QUICK}": r"without drafts .* 1 of 1 the same",
    f"speed.py families {{data}} {QUICK}": r"Random qwen3_5_text.*\n  stock",
    f"speed.py captions {{data}} {QUICK}": r"stock .* of 24 the same",
    f"speed.py vision {{data}} {QUICK}": r"EncQA: packed",
    "footprint.py --repeats 1 images questions compare2 vdc calibrated tsv2 scorer minute": (
        r"(.*: \d+\.\d s, peak .*\n(  .*\n)?){8}"
    ),
    "false_positives.py --sweeps 1 --trials 1": r"a fit reader .* 100.0% of 1",
    "host_time.py": r"28 layer\(s\).* the layers \d",
    "interruptions.py": r"same: True",
    "invention.py {data} {folder} {served}": r"padded claims \{",
    "paper_table.py --repeats 1": r"(.*: \d+\.\d s, peak .*\n){7}prism .*loaded 1 and 1 time",
    "race.py --seeds 2 --runs 1": r"sent ([\d,]+), the simulation \1",
    "report_opening.py": r"MB, open in",
    "verdicts.py {data} {folder} {served}": r"statement: ",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, long = tmp_path_factory.mktemp("models"), {"max_position_embeddings": 8192}
    return {
        "reader": tiny.text_model(root / "reader", "llama", **long),
        "vlm": tiny.vision_model(root / "vlm", "idefics3", **long),
    }


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: re.split(r" [{-]", line)[0])
def test_a_script_runs(line, models, serve, tmp_path, request):
    served = f"--reader local-chat-completions --reader_args {serve(claims.read).args}"
    names = models | {"folder": tmp_path, "served": served}
    if "{data}" in line:
        names["data"] = request.getfixturevalue("reference_data")
    done = subprocess.run(
        [sys.executable, *line.format(**names).split()],
        cwd=REPOSITORY / "perf",
        env=os.environ | {"PERF_SMOKE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(COMMANDS[line], done.stdout), done.stdout


def test_every_documented_script_is_run():
    pages = [*REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("tasks/*/README.md")]
    named = {
        script
        for page in pages
        for script in re.findall(r"perf/(speed\.py \w+|\w+\.py)", page.read_text())
    }
    assert len(named) > 10
    not_run = {script for script in named if not any(c.startswith(script) for c in COMMANDS)}
    assert not_run <= {"gpu_check.py", "plain_vllm.py", "sweep_workload.py"}
