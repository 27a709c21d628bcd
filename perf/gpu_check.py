"""Time a sweep as whole commands: `tellback run` on each backend, and a plain vLLM script.

    python perf/gpu_check.py [--tiny] [--ways hf vllm plain] [--checkpoints 3] [--workload FOLDER]

It needs no network. `sweep_workload.py` writes the checkpoints and the questions, at full size on
a GPU and else tiny.

The cost of a further checkpoint is the mean time from one checkpoint's end to the next one's, in
each phase: checking its files, captioning, and reading. The ends are seen from outside, as the
times at which files appear. Writing the report counts only in the wall time. The GPU's busy share
is the mean of the utilisation that nvidia-smi reports ten times a second.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tabulate import tabulate

HERE = Path(__file__).parent
TITLES = {
    "hf": "tellback run, default backend",
    "vllm": "tellback run, vLLM",
    "plain": "Plain vLLM script",
}
SECONDS_BETWEEN_SAMPLES = 0.1
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
HAS_GPU = shutil.which("nvidia-smi") is not None
Span = tuple[float, float]  # a start and an end


@dataclass(frozen=True)
class Way:
    commands: list[list[object]]
    phases: list[str]  # for each, the pattern of what appears in a checkpoint's folder at its end


@dataclass
class Timeline:
    start: float = field(default_factory=time.monotonic)
    end: float = 0.0
    appeared: dict[str, list[float]] = field(default_factory=dict)  # by phase, in order
    utilisation: list[tuple[float, float]] = field(default_factory=list)  # with its time

    def measure_busy_share(self, spans: Sequence[Span]) -> str:
        samples = [u for at, u in self.utilisation if any(a <= at <= b for a, b in spans)]
        return f"{statistics.mean(samples):.0f}%" if samples else "no GPU"


def build_way(name: str, workload: Path, checkpoints: Sequence[Path], output: Path) -> Way:
    data, reader = workload / "set", workload / "reader"
    if name == "plain":
        script = [sys.executable, HERE / "plain_vllm.py"]
        commands = [[*script, "caption", data, output, folder] for folder in checkpoints]
        commands.append([*script, "read", data, output, reader])
        return Way(commands, ["*/captions.json", "*/answers.json"])
    command = [Path(sys.executable).with_name("tellback"), "run", "captionqa"]
    command += ["--data", data, "--output_path", output, "--reader_args", f"pretrained={reader}"]
    for folder in checkpoints:
        command += ["--model_args", f"pretrained={folder}"]
    if name == "vllm":
        command += ["--model", "vllm-vlm", "--reader", "vllm"]
    return Way([command], ["*/", "*/captions.json", "*/samples_captionqa_2*.jsonl"])


@contextmanager
def sampling_gpu(timeline: Timeline) -> Iterator[None]:
    if not HAS_GPU:
        yield
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu"]
    query += ["--format=csv,noheader,nounits", f"--loop-ms={1000 * SECONDS_BETWEEN_SAMPLES:.0f}"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as sampler:

        def collect() -> None:
            for line in sampler.stdout:
                timeline.utilisation.append((time.monotonic(), float(line)))

        (collector := threading.Thread(target=collect)).start()
        try:
            yield
        finally:
            sampler.terminate()
            collector.join()


def run_way(way: Way, output: Path, cache: Path) -> Timeline:
    """Each way gets an empty cache, so that tellback reads every checkpoint as if it were new."""
    timeline, variables = Timeline(), os.environ | OFFLINE | {"TELLBACK_CACHE": str(cache)}

    def note_new_files() -> None:
        for phase in way.phases:
            times = timeline.appeared.setdefault(phase, [])
            times += [time.monotonic()] * (len(list(output.glob(phase))) - len(times))

    with sampling_gpu(timeline):
        for command in way.commands:
            with subprocess.Popen(list(map(str, command)), env=variables, stdout=sys.stderr) as run:
                while run.poll() is None:
                    time.sleep(SECONDS_BETWEEN_SAMPLES)
                    note_new_files()
            if run.returncode:
                sys.exit(f"{command[0]} failed. Its log is above.")
    timeline.end = time.monotonic()
    return timeline


def build_row(name: str, timeline: Timeline, checkpoints: int) -> list[str]:
    if any(len(times) != checkpoints for times in timeline.appeared.values()):
        sys.exit(f"{TITLES[name]} did not write the expected files for each checkpoint.")
    spans = [(times[0], times[-1]) for times in timeline.appeared.values()]
    by_phase = [(end - start) / (checkpoints - 1) for start, end in spans]
    return [
        TITLES[name],
        f"{timeline.end - timeline.start:.0f} s",
        timeline.measure_busy_share([(timeline.start, timeline.end)]),
        f"{sum(by_phase):.1f} s ({' + '.join(f'{seconds:.1f}' for seconds in by_phase)})",
        timeline.measure_busy_share(spans),
    ]


def describe_machine(ways: Sequence[str]) -> str:
    packages = ["torch", "transformers", "lm_eval"]
    if {"vllm", "plain"} & set(ways):
        packages.append("vllm")
    device = "a CPU"
    if HAS_GPU:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        device = subprocess.check_output(query, text=True).splitlines()[0]
    return f"{device}, with {', '.join(f'{name} {metadata.version(name)}' for name in packages)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tiny", action="store_true", default=not HAS_GPU)
    add("--ways", nargs="+", choices=TITLES, default=list(TITLES) if find_spec("vllm") else ["hf"])
    add("--checkpoints", type=int, choices=range(2, 10), default=3)
    add("--workload", type=Path, help="a folder in which the checkpoints are kept between runs")
    given = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        workload = given.workload or scratch / "workload"
        if not workload.exists():  # in a process of its own, whose end frees the GPU
            writer = [sys.executable, HERE / "sweep_workload.py", workload]
            writer += [f"--checkpoints={given.checkpoints}", *(["--tiny"] if given.tiny else [])]
            subprocess.run(writer, check=True, stdout=sys.stderr)
        checkpoints = [workload / f"vl{number}" for number in range(1, given.checkpoints + 1)]
        for name in given.ways:
            way = build_way(name, workload, checkpoints, scratch / name)
            timeline = run_way(way, scratch / name, scratch / f"{name}-cache")
            rows.append(build_row(name, timeline, given.checkpoints))
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(
        f"\nA sweep of {given.checkpoints} random checkpoints on {describe_machine(given.ways)}.\n"
    )
    headings = [
        "Way",
        "Wall time",
        "GPU busy",
        "A further checkpoint (by phase)",
        "GPU busy in that",
    ]
    print(tabulate(rows, headings, tablefmt="github"))
    if given.tiny:
        print("\nThese models are tiny, so the times only show that everything runs.")


if __name__ == "__main__":
    main()
