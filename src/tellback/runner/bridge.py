"""A stage and its replies through the harness's `evaluate`, for its results and samples files."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from more_itertools import map_reduce

from tellback.models.prompt import Request
from tellback.models.record import ModelRecord
from tellback.models.reply import Reply
from tellback.runs.folder import RunFolder
from tellback.runs.samples import write_samples
from tellback.tasks.documents import Doc
from tellback.tasks.scored import Scored
from tellback.tasks.scoring_task import UNDEFINED_STDERR, ScoringTask
from tellback.tasks.stage import Stage
from tellback.utils.files import write_json


class _AnsweredTask(ScoringTask):
    def __init__(self, stage: Stage, requests: Sequence[Request]) -> None:
        super().__init__(stage)
        self.MULTIMODAL = False  # no image passes through the harness, so it need not check
        self.config.generation_kwargs, self.config.num_fewshot = stage.decoding.as_kwargs(), 0
        self._requests = map_reduce(requests, lambda request: request.id)

    def request_arguments(self, doc: Doc, settings: dict[str, Any]) -> list[tuple[Any, ...]]:
        return [
            (request.prompt.merged(), self.config.generation_kwargs)
            + (({"visual": request.images},) if self.stage.task.shows_images else ())
            for request in self._requests[doc["id"]]
        ]


class _Replay(LM):
    def __init__(self, replies: Sequence[Reply]) -> None:
        super().__init__()
        self._replies = replies

    def generate_until(self, requests: Sequence[Any]) -> Sequence[Reply]:
        return self._replies

    def loglikelihood(self, requests: Sequence[Any]) -> Any:
        raise NotImplementedError("tellback's tasks only generate")

    loglikelihood_rolling = loglikelihood


def score_and_log(
    stage: Stage,
    requests: Sequence[Request],
    replies: Sequence[Reply],
    model: ModelRecord,
    folder: RunFolder,
    label: str,
) -> Scored:
    task, name = _AnsweredTask(stage, requests), stage.task.name
    results = evaluate(
        lm=_Replay(replies), task_dict={"tasks": {name: task}}, limit=stage.count, bootstrap_iters=0
    )
    task.tidy(values := results["results"][name])
    task.scored.values = {
        key: None if value == UNDEFINED_STDERR else value
        for key, value in values.items()
        if "," in key
    }
    date = datetime.now().isoformat().replace(":", "-")  # the harness's own naming
    samples = results.pop("samples")[name]
    path = folder.claim(label, "samples", f"samples_{name}_{date}.jsonl")
    write_samples(path, samples, len(stage.docs))
    results |= {
        "config": {"model": model.backend, "model_args": model.args, "limit": stage.count},
        "model_source": model.backend,
        "model_name": model.name,
        "date": time.time(),
    }
    write_json(folder.claim(label, "results", f"results_{date}.json"), results)
    return task.scored
