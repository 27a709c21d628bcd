"""The same requests through the harness's own `generate_until` and through the packed path."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from tellback.captions.chain import with_given_captions
from tellback.models.backends.hf_loading import load_hugging_face
from tellback.models.dialogue import Dialogue, find_chat_template
from tellback.models.generation import Decoding
from tellback.models.packed.engine import AutoBatch, PackedEngine
from tellback.models.prompt import RenderedRequest
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec
from tellback.stage import Stage
from tellback.tasks.registry import Registry

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # whose `support` builds random models
Timed = tuple[float, Sequence[str]]  # seconds, and replies


def load(name: str | Path, dtype: str, device: str, *, sees: bool = False) -> HFLM:
    spec = ModelSpec("hf-multimodal" if sees else "hf", {"pretrained": str(name)}, device=device)
    return load_hugging_face(spec, {"dtype": dtype})


@dataclass(frozen=True)
class Work:
    lm: HFLM
    requests: list[RenderedRequest]
    settings: dict

    @classmethod
    def of(cls, lm: HFLM, name: str, keep: Callable = list, **options: object) -> "Work":
        task = Registry().find(name).get_task(name)
        template = find_chat_template(lm, {"enable_thinking": False})  # as for a reader
        dialogue = Dialogue(lm, RequestSettings(Decoding(), Decoding()), template, lm.tokenizer)
        parsed, requests = task.options.parse(options), []
        stage = Stage(
            task, parsed, task.load_documents(parsed, inputs=True), task.build_decoding(parsed, {})
        )
        for doc in keep(with_given_captions(stage).docs if task.reads else stage.docs):
            for r in task.build_requests(doc):
                context = dialogue.render_prompt(r)
                requests.append(
                    RenderedRequest(str(len(requests)), r.id, r.group, context, r.images)
                )
        return cls(lm, requests, stage.decoding.as_kwargs())

    def but(self, **settings: object) -> "Work":
        return replace(self, settings=self.settings | settings)

    def first(self, count: int | None) -> "Work":
        return replace(self, requests=self.requests[:count])

    def stock(self, size: int) -> Timed:
        self.lm.batch_size_per_gpu, instances = size, []
        for r in self.requests:
            shown = [{"visual": r.images}] if r.images else []
            instances.append(
                Instance("generate_until", {}, (r.context, {**self.settings}, *shown), 0)
            )
        started = time.perf_counter()
        replies = self.lm.generate_until(instances, disable_tqdm=True)
        return time.perf_counter() - started, replies

    def best_stock(self, sizes: Sequence[int], trial: int) -> Callable[[], Timed]:
        """At the batch size that is fastest on the first `trial` requests."""
        self.first(1).but(max_gen_toks=1).stock(1)  # warms up
        trials = {size: self.first(trial).stock(size)[0] for size in sizes if len(sizes) > 1}
        best = min(trials, key=trials.get, default=sizes[0])
        tried = ", ".join(f"{size}: {seconds:.1f} s" for size, seconds in trials.items())
        print(f"  The stock batch size is {best} ({tried or 'as given'}).", file=sys.stderr)
        return lambda: self.stock(best)

    def packed(self, **sizes: int) -> Callable[[], Timed]:
        """Laying out the weights counts as loading. Nothing else is kept between runs."""
        first = PackedEngine(self.lm, 8, AutoBatch())

        def run(work: Work = self) -> Timed:
            engine = PackedEngine(self.lm, 8, AutoBatch())  # a new one has no encoded images
            engine.sizes = replace(first.sizes, **sizes)
            engine.network, engine.distances = first.network, first.distances
            engine.detokenizer = first.detokenizer
            started, decoding = time.perf_counter(), Decoding.parse(work.settings)
            batches = engine.generate(work.requests, decoding, 0)
            replies = {key: reply for batch in batches for key, reply in batch.items()}
            assert engine.path == "packed", engine.path
            return time.perf_counter() - started, [
                replies[request.key] for request in work.requests
            ]

        run(self.first(2).but(max_gen_toks=2))
        return run


def in_turns(ways: Mapping[str, Callable[[], Timed]], repeats: int) -> dict[str, Timed]:
    """The median time of each way. They take turns, since a shared machine's speed drifts."""
    runs = {name: [] for name in ways}
    for _ in range(repeats):
        for name, way in ways.items():
            runs[name].append(way())
            print(f"  {name}: {runs[name][-1][0]:.4g} s", file=sys.stderr, flush=True)
    return {
        name: (statistics.median(t for t, _ in timed), timed[0][1]) for name, timed in runs.items()
    }
