"""The time and memory of a table of other tools' logs, and the model loads of `prism`.

    python perf/paper_table.py [--repeats 3]

The targets are a table of 12 checkpoints on 10 tasks of 2,500 items in under 20 s and 1 GB, growing
linearly, and one load of each model for five sets. Times are medians of whole commands.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import fakes
from lm_eval.api.registry import register_model
from smoke import choose_size

import tellback

TASKS, ITEMS, CHECKPOINTS = 10, choose_size(2500, 10), 12
MAX_SECONDS, MAX_MEGABYTES = 20, 1000
WORDS = ["light", "table", "green", "beside", "small", "the", "which", "number"]
COMMANDS = {
    "table": ["table", "--columns", "headline,average"],
    "compare": ["compare"],
    "compare --metric average": ["compare", "--metric", "average"],
    "items": ["items", "--output_path", "items.parquet"],
}


def write_words(seed: object, count: int) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


def build_lm_eval_sample(number: int, question: str, reply: str, mark: float) -> dict:
    """Four items share an image, and a prompt has about 1,000 bytes."""
    image = f"{number // 4:064x}"
    request = {"arg_0": question * 4, "arg_1": {"until": []}, "arg_2": {"visual": [image]}}
    return {
        "doc_id": number,
        "doc": {"question": question, "answer": "A", "category": f"c{number % 8}", "image": image},
        "target": "A",
        "arguments": {"gen_args_0": request},
        "resps": [[reply]],
        "filtered_resps": [reply],
        "filter": "none",
        "metrics": ["acc", "relaxed"],
        **dict.fromkeys(["doc_hash", "prompt_hash", "target_hash"], f"{number:064x}"),
        **dict.fromkeys(["acc", "relaxed"], mark),
    }


def build_lmms_eval_sample(number: int, question: str, reply: str, mark: float) -> dict:
    value = {"question_id": str(number), "score": mark, "category": f"c{number % 8}"}
    sample = {"doc_id": number, "target": "A", "filtered_resps": reply, "input": question}
    return sample | {"input_media": [f"{number // 4}.jpg"], "acc": value, "relaxed": value}


def write_logs(root: Path, checkpoints: int, items: int) -> Path:
    """Half of the tasks are logged by each tool. A reply has 80 words."""
    questions = [write_words(number, 40) for number in range(items)]
    replies = [write_words(-number, 80) for number in range(100)]
    tools = [
        ("lm-eval", build_lm_eval_sample, "results_{date}.json", "samples_{task}_{date}.jsonl"),
        ("lmms-eval", build_lmms_eval_sample, "{date}_results.json", "{date}_samples_{task}.jsonl"),
    ]
    date = "2026-01-01T00-00-00.0"
    for step in range(checkpoints):
        for tool, build_sample, results_name, samples_name in tools:
            (folder := root / tool / f"checkpoint-{step}").mkdir(parents=True)
            tasks, figures = [f"{tool}_{number}" for number in range(TASKS // 2)], {}
            for task in tasks:
                rng = random.Random(f"{task} {step}")
                marks = [float(rng.random() < 0.5 + step / 200) for _ in range(items)]
                figures[task] = dict.fromkeys(["acc,none", "relaxed,none"], statistics.mean(marks))
                with (folder / samples_name.format(task=task, date=date)).open("w") as file:
                    for number, mark in enumerate(marks):
                        question = f"{task} {questions[number]}"
                        sample = build_sample(number, question, rng.choice(replies), mark)
                        print(json.dumps(sample), file=file)
            results = {
                "results": figures,
                "higher_is_better": {task: {"acc": True, "relaxed": True} for task in tasks},
                "config": {"model_args": f"pretrained=out/checkpoint-{step}"},
            }
            (folder / results_name.format(date=date)).write_text(json.dumps(results))
    return root


def measure_command(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Returns the seconds and the peak megabytes of one command."""
    line, started = [sys.executable, "-m", "tellback", *arguments, "."], time.perf_counter()
    process = subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{line} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def time_tables(repeats: int) -> bool:
    """Prints each case's figures, and returns whether the main one meets its targets."""
    cases = {
        (CHECKPOINTS, ITEMS): list(COMMANDS),
        (CHECKPOINTS // 2, ITEMS): ["table"],
        (2 * CHECKPOINTS, ITEMS): ["table"],
        (CHECKPOINTS, 2 * ITEMS): ["table"],
    }
    figures = {}
    for (checkpoints, items), names in cases.items():
        with tempfile.TemporaryDirectory() as root:
            folder = write_logs(Path(root), checkpoints, items)
            size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
            for name in names:
                measured = [measure_command(COMMANDS[name], folder) for _ in range(repeats)]
                seconds, peak = map(statistics.median, zip(*measured, strict=True))
                figures[name, checkpoints, items] = seconds, peak
                case = f"{checkpoints} checkpoints, {TASKS} tasks of {items:,} ({size:.0f} MB)"
                print(f"{name}, {case}: {seconds:.1f} s, peak {peak:.0f} MB", flush=True)
    seconds, peak = figures["table", CHECKPOINTS, ITEMS]
    return seconds < MAX_SECONDS and peak < MAX_MEGABYTES


def count_prism_loads(root: Path) -> bool:
    """Runs five mixed sets with both controls, and returns whether each model was loaded once."""
    loads = Counter[str]()

    @register_model("counted")
    class CountedModel(fakes.FakeModel):
        def __init__(self, model: str, **_: object) -> None:
            super().__init__()
            loads[model] += 1

    images, sets = ITEMS // 5, []
    fakes.write_images(root, 5 * images, 64)
    for number in range(5):
        rows = ["image,question,A,B,C,answer"]
        for index in range(ITEMS):
            choices = "cat,dog,cup" if index % 2 else ",,"
            rows.append(f"{number * images + index % images}.jpg,What is {index}?,{choices},cat")
        sets.append(root / f"set{number}.csv")
        sets[-1].write_text("\n".join(rows))
    started = time.perf_counter()
    tellback.run(
        "prism",
        data=sets,
        model="counted",
        model_args="model=captioner",
        reader="counted",
        reader_args="model=reader",
        options={"blind": True, "direct": True},
        batch_size=8,
        output_path=root / "run",
    )
    print(
        f"prism on 5 sets of {ITEMS:,} questions, with both controls: "
        f"{time.perf_counter() - started:.1f} s, with the model and the reader loaded "
        f"{loads['captioner']} and {loads['reader']} time(s)"
    )
    return loads == {"captioner": 1, "reader": 1}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    is_fast = time_tables(parser.parse_args().repeats)
    with tempfile.TemporaryDirectory() as scratch:
        loads_once = count_prism_loads(Path(scratch))
    sys.exit(0 if is_fast and loads_once else "A target was missed.")
