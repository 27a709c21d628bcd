"""The harness task class that every YAML file names. It adds guards and no scoring of its own."""

import logging
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from more_itertools import map_reduce

from tellback.models import prompt as prompts
from tellback.tasks.definition import OWN_KEYS, TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.host import check_host, empty_reply_alarm, find_host, host_warnings
from tellback.tasks.metrics import aggregations, observations
from tellback.tasks.options import METADATA_KEY
from tellback.tasks.scored import Scored
from tellback.utils.errors import InputError
from tellback.utils.media import check_images

# Below the harness's logger, so that the stock command shows these lines.
logger = logging.getLogger("lm_eval.tasks.tellback")


class TellbackTask(ConfigurableTask):
    def __init__(self, config: dict[str, Any]) -> None:
        self.definition = TaskDefinition(config)
        self.options = self.definition.options.from_metadata(config["metadata"])
        self.documents = self.definition.documents(self.options, inputs=True)
        if any(doc.get("generated") for doc in self.documents):
            config["task_alias"] = f"{self.definition.name} (generated charts)"
        self._metrics = self.definition.metrics(self.documents)
        self._lm: Any = None
        self._served = False
        # The harness merges model_args into the metadata, and they may hold a key.
        metadata = {"version": self.definition.version, METADATA_KEY: self.options.model_dump()}
        own = {key: value for key, value in config.items() if key not in OWN_KEYS}
        super().__init__(config=own | {"metadata": metadata, "metric_list": []})
        self._aggregation_list = aggregations(self._metrics)
        self._higher_is_better = {m.name: m.higher_is_better for m in self._metrics}

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = {"test": self.documents}

    def doc_to_text(self, doc: Doc, *_: Any) -> str:
        return prompts.user_message(self._prompts(doc)[0], self._lm)

    def _prompts(self, doc: Doc, system_instruction: str | None = None) -> list[prompts.Prompt]:
        system = "\n\n".join(filter(None, [system_instruction, self.config.description]))
        images = len(self.definition.images(doc))
        return [prompts.Prompt(text, system, images) for text in self.definition.texts(doc)]

    def build_all_requests(self, **settings: Any) -> None:
        if self.config.num_fewshot:
            raise InputError(f"{self.task_name} is a zero-shot task. Leave out --num_fewshot.")
        if settings.get("samples"):
            settings["samples"].sort()  # in place: unsorted, the harness logs swapped doc_ids
        host = find_host(settings.get("chat_template"))
        templated = bool(settings.get("apply_chat_template"))
        check_host(host, chat_template=templated, shows_images=self.definition.shows_images)
        for note in [*self.documents.notes, *host_warnings(host)]:
            logger.warning("%s: %s", self.task_name, note)
        if not getattr(host.lm, "RENDERS_PROMPTS", False):
            called_for = self.options.generation_kwargs(self.definition.name)
            prompts.refuse_expected_ratings(called_for, "the stock lm_eval")
        self.config.generation_kwargs = prompts.decoding_settings(self.config.generation_kwargs)
        self._lm, self._served = host.lm, prompts.is_served(host.lm)
        try:
            # The request cache ignores options, so it would serve another run's prompts.
            super().build_all_requests(**settings | {"cache_requests": False})
        finally:
            self._lm = None  # a task must not keep a model in memory
        self._check_requests(host.lm)

    def _check_requests(self, lm: Any) -> None:
        if self.definition.shows_images:
            visuals = [request.args[2]["visual"] for request in self.instances]
            prompts.check_image_count(lm, max(map(len, visuals)))
            check_images(image for visual in visuals for image in visual)
        contexts = ((request.doc["id"], request.args[0]) for request in self.instances)
        prompts.check_lengths(lm, contexts, self.config.generation_kwargs["max_gen_toks"])

    def fewshot_context(self, doc: Doc, *_: Any, **settings: Any) -> list[Any]:
        asked = self._prompts(doc, settings.get("system_instruction"))
        if getattr(self._lm, "RENDERS_PROMPTS", False):
            return [prompt.dumps() for prompt in asked]
        template = settings.get("chat_template") if settings.get("apply_chat_template") else None
        return [prompts.render(prompt, self._lm, template) for prompt in asked]

    def construct_requests(self, doc: Doc, ctx: list[Any], **settings: Any) -> list[Instance]:
        requests = []
        for index, context in enumerate(ctx):
            request = super().construct_requests(doc, context, **settings)
            request.idx = index
            requests.append(request)
        return requests

    def apply_filters(self) -> None:
        super().apply_filters()
        if self.definition.shows_images:
            # Sample logging would encode each image as a PNG, only to hash it.
            for request in self.instances:
                digests = [image.source.digest() for image in request.args[2]["visual"]]
                request.arguments = (*request.args[:2], {"visual": digests})
        scored = self.scored()
        for alarm in scored.alarms() + (empty_reply_alarm(scored.replies) if self._served else []):
            logger.warning("%s: %s", self.task_name, alarm)

    def scored(self) -> Scored:
        """This process's replies, once the model has answered."""
        requests = map_reduce(self.instances, lambda request: request.doc["id"])
        replies = {name: [request.resps[0] for request in made] for name, made in requests.items()}
        return Scored(self.definition, [made[0].doc for made in requests.values()], replies)

    def process_results(self, doc: Doc, results: Sequence[Any]) -> dict[str, Any]:
        if "bypass" in self._aggregation_list:  # --predict_only
            return {"bypass": None}
        return observations(self._metrics, doc, self.definition.outcome(doc, results))
