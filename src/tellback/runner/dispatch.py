"""Ask a model only for the replies that a run folder does not hold yet."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from tellback.models.generation import Decoding
from tellback.models.loading import check_server
from tellback.models.prompt import Request
from tellback.models.reply import Failure, Reply
from tellback.models.spec import ModelSpec
from tellback.runner.cache import ReplyCache
from tellback.runs.entry import Usage
from tellback.runs.folder import RunFolder
from tellback.utils.errors import RunError, TellbackError, first_few
from tellback.utils.files import digest
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, folder: RunFolder, worker: Worker, seed: int) -> None:
        self.folder, self.seed = folder, seed
        self._worker = worker
        self.usage: dict[str, Usage] = {}  # by stage
        self._to_probe: ModelSpec | None = None

    def probe_before_spending(self, later: ModelSpec) -> None:
        """If another model is about to be asked anything, first see that `later`'s server works."""
        self._to_probe = later

    def ask(
        self, stage: str, spec: ModelSpec, requests: Sequence[Request], decoding: Decoding
    ) -> list[Reply]:
        """A reply for each request. If any fails, the rest are stored and `RunError` is raised."""
        seed = self.seed if decoding.do_sample else None
        common = digest([spec.identity, decoding.as_kwargs(), seed])
        keys = [
            digest([common, r.id, vars(r.prompt), [image.source.digest() for image in r.images]])
            for r in requests
        ]
        seconds = 0.0
        with ReplyCache(self.folder.path / "replies" / f"{stage}.jsonl") as cache:
            pending = {key: r for key, r in zip(keys, requests, strict=True) if key not in cache}
            if pending:
                job = Job(spec, pending, decoding, self.seed)
                seconds = self._generate(stage, job, cache, len(requests))
            elif requests:
                logger.info("%s: all %d replies are stored already", stage, len(requests))
            replies = [cache[key] for key in keys]
        counts = [reply.tokens for reply in replies if reply.tokens]
        self.usage[stage] = Usage(
            requests=len(requests),
            sent=len(pending),
            cut_off=len(
                {r.id for r, reply in zip(requests, replies, strict=True) if reply.cut_off}
            ),
            prompt_tokens=sum(count[0] for count in counts) if counts else None,
            reply_tokens=sum(count[1] for count in counts) if counts else None,
            seconds=seconds,
            paths=sorted({reply.path for reply in replies}),
        )
        return replies

    def _generate(self, stage: str, job: Job, cache: ReplyCache, total: int) -> float:
        """Returns the seconds that it took, without loading the model."""
        later, self._to_probe = self._to_probe, None
        if later is not None and later is not job.spec:
            check_server(later)
        failures: dict[str, Failure] = {}
        try:
            arriving = self._worker.answer(job)
            first, started = next(arriving), time.perf_counter()
            done = total - len(job.requests)
            with tqdm(total=total, initial=done, desc=stage, unit="reply") as bar:
                for batch in chain([first], arriving):
                    cache.add(
                        {k: a for k, a in batch.items() if isinstance(a, Reply)}, job.requests
                    )
                    failures |= {k: a for k, a in batch.items() if isinstance(a, Failure)}
                    bar.update(len(batch))
        except (TellbackError, OSError):
            raise
        except Exception as error:
            raise RunError(
                f"{stage}: {job.spec.name} failed ({type(error).__name__}: {error}). The replies "
                "so far are kept; run the same command again to go on."
            ) from error
        if failures:
            failed = first_few(job.requests[key].id for key in failures)
            raise RunError(
                f"{stage} is incomplete and has no score: {len(failures)} of {total} requests "
                f"failed: {failed} ({next(iter(failures.values())).reason}). The other replies are "
                "kept; the same command sends only these again."
            )
        return time.perf_counter() - started


@contextmanager
def dispatching(
    path: Path | None, seed: int = 1234, worker: Worker | None = None
) -> Iterator[Dispatcher]:
    """Hold a folder, or a temporary one, and release any model at the end."""
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory()))
        worker = worker or LocalWorker()
        dispatcher = Dispatcher(stack.enter_context(RunFolder.locked(path)), worker, seed)
        stack.callback(worker.release)
        try:
            yield dispatcher
        except OSError as error:
            raise RunError(
                f"Could not go on in {path}: {error}. The replies so far are kept; put this right "
                "and run the same command again."
            ) from error
