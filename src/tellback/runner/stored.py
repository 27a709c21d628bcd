"""The model that the harness sees under `tellback run`."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM

from tellback.models.prompt import Prompt
from tellback.models.spec import ModelSpec
from tellback.runner.dispatch import Asker
from tellback.workers.local import Ask


class StoredLM(LM):
    """Answers from the run folder, and loads the real model only for what is not there."""

    # Tasks hand over prompts unrendered, since a chat template needs the real model.
    RENDERS_PROMPTS = True

    def __init__(self, asker: Asker, spec: ModelSpec, stage: str, *, shows_images: bool) -> None:
        super().__init__()
        self._asker, self._spec, self._stage = asker, spec, stage
        if shows_images:  # the harness copies every sample if this attribute exists at all
            self.MULTIMODAL = True

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        asks = [
            Ask(
                request.doc["id"],
                request.doc["cluster"],
                Prompt.loads(request.args[0]),
                request.args[2]["visual"] if len(request.args) > 2 else (),
            )
            for request in requests
        ]
        return self._asker.ask(self._stage, self._spec, asks, requests[0].args[1])

    def loglikelihood(self, requests: Sequence[Any]) -> Any:
        raise NotImplementedError("tellback's tasks only generate")

    loglikelihood_rolling = loglikelihood
