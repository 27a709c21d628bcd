"""One task through the harness's `evaluate`, and its results and samples files."""

import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from tellback.models.spec import ModelSpec
from tellback.runner.dispatch import Asker
from tellback.runner.stored import StoredLM
from tellback.tasks.definition import TASKS_FOLDER
from tellback.tasks.options import METADATA_KEY
from tellback.tasks.scored import Scored
from tellback.utils.files import write_json, write_json_lines


def evaluate_task(
    asker: Asker,
    name: str,
    spec: ModelSpec,
    options: Mapping[str, Any],
    gen_kwargs: Mapping[str, Any],
    limit: int | None,
    label: str,
) -> tuple[Scored, list[str]]:
    """Run a task and save its files under `label`. Returns the replies and the data's notes."""
    manager = TaskManager(
        include_path=str(TASKS_FOLDER), include_defaults=False, metadata={METADATA_KEY: options}
    )
    loaded = manager.load([name])
    task = loaded["tasks"][name]
    task.set_config("generation_kwargs", dict(gen_kwargs))
    task.set_config("num_fewshot", 0)
    lm = StoredLM(asker, spec, name, shows_images=task.definition.shows_images)
    results = evaluate(lm=lm, task_dict=loaded, limit=limit, bootstrap_iters=0)
    samples = results.pop("samples")[name]
    described = spec.describe()
    results |= {
        "config": {"model": described["backend"], "model_args": spec.safe_args, "limit": limit},
        "model_source": described["backend"],
        "model_name": spec.name,
        "date": time.time(),
    }
    date = datetime.now().isoformat().replace(":", "-")  # the harness's own naming
    samples_path = asker.folder.claim(label, "samples", f"samples_{name}_{date}.jsonl")
    write_json_lines(samples_path, _as_logged(samples))
    write_json(asker.folder.claim(label, "results", f"results_{date}.json"), results)
    return task.scored(), task.documents.notes


def _as_logged(samples: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The harness's layout for samples. Its own writer is not atomic and swallows errors."""
    for sample in samples:
        arguments = {
            f"gen_args_{i}": {f"arg_{j}": argument for j, argument in enumerate(request)}
            for i, request in enumerate(sample["arguments"])
        }
        yield sample | {
            "arguments": arguments,
            "target": str(sample["target"]),
            "filtered_resps": [str(reading) for reading in sample["filtered_resps"]],
        }
