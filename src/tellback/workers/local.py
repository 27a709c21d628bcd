"""The worker on this machine. It keeps a model in this process, but vLLM in child processes."""

import io
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from tellback.models.backends import backend_of
from tellback.models.dialogue import Dialogue, ReasoningBudget
from tellback.models.engine import Engine
from tellback.models.loading import ModelSlot
from tellback.models.prompt import RenderedRequest, check_image_count
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.settings import RequestSettings
from tellback.models.video import is_native
from tellback.utils import limits
from tellback.utils.files import to_json
from tellback.utils.files.text import well_formed
from tellback.utils.logs import log_to_standard_error
from tellback.utils.media.images import LazyImage
from tellback.workers import gpus
from tellback.workers.job import Job, Worker
from tellback.workers.remote import RemoteWorker, serve
from tellback.workers.team import Team, one_share_each

logger = logging.getLogger(__name__)

_SECONDS_TO_END = 20
_STANDARD_ERROR = 2
# With these, vLLM's own process group would try to join the launcher's.
_OF_A_LAUNCHER = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")


class LocalWorker:
    def __init__(self, device: str | None = None) -> None:
        self._device = device
        self._worker: Worker = InProcessWorker()
        self._held: str | None = None

    def release(self) -> None:
        self._held = None
        self._worker.release()

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        spec = job.spec.on_device(self._device)
        if self._held != spec.identity:
            self.release()
            logger.info("Loading %s", spec.name)
            children = list(map(SubprocessWorker, gpus.for_processes(spec)))
            self._worker = Team(children, one_share_each) if children else InProcessWorker()
            self._held = spec.identity
        try:
            yield from self._worker.answer(replace(job, spec=spec))
        except BaseException:
            if isinstance(self._worker, Team):  # or its engines would go on with the whole stage
                self.release()
            raise


class InProcessWorker:
    def __init__(self) -> None:
        self._slot = ModelSlot()
        # What it has learnt of the model is kept for the next share of the same stage.
        self._last: tuple[str, RequestSettings, ReasoningBudget] | None = None

    def release(self) -> None:
        self._forget()
        self._slot.release()

    def _forget(self) -> None:
        if self._last is not None:
            self._last[2].dialogue.release()  # a traceback may still hold it
        self._last = None

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        spec, settings = job.spec, job.settings
        if self._last and self._last[:2] != (spec.identity, settings):
            self._forget()
        engine = self._slot.engine(spec)
        engine.end_marker = settings.end_marker
        self._last = self._last or (spec.identity, settings, _asking(engine, job))
        asking = self._last[2]
        stills = (r.images for r in job.requests.values() if not is_native(r.video))
        check_image_count(engine.lm, max(map(len, stills), default=0))
        requests = [
            RenderedRequest(
                key,
                request.id,
                request.group,
                asking.dialogue.context(request),
                request.images,
                video=request.video,
                seed_key=job.seed_keys.get(key, key),
            )
            for key, request in job.in_order()
        ]
        yield {}
        prompts = {request.key: _as_text(request, settings) for request in requests[:1]}
        with closing(asking.answer(requests, job.seed)) as batches:
            for batch in batches:
                yield {k: _storable(answer, engine, prompts.get(k)) for k, answer in batch.items()}


def _as_text(request: RenderedRequest, settings: RequestSettings) -> str:
    """A server gets a list of messages, and applies its own template to them."""
    if isinstance(context := getattr(request.context, "prompt", request.context), str):
        return settings.doubled_bos * bool(request.images) + context
    return to_json(context, indent=1)


def _asking(engine: Engine, job: Job) -> ReasoningBudget:
    lm, template = engine.lm, None
    if job.spec.chat_template:
        template = backend_of(lm).chat_template(lm, job.settings.template_args)
    return ReasoningBudget(engine, Dialogue(lm, job.settings, template, engine.tokenizer))


def _storable(answer: Reply | Failure, engine: Engine, prompt: str | None) -> Reply | Failure:
    if isinstance(answer, Failure):
        return answer
    if len(answer) > limits.REPLY_CHARACTERS:
        return Failure(f"more than {limits.REPLY_CHARACTERS:,} characters")
    texts = {"text": answer, "reasoning": answer.reasoning, "refusal": answer.refusal}
    texts["prompt"] = prompt
    if not engine.watches_logits and answer.is_one_token_repeated:
        answer = answer.but(repeats=True)
    return answer.but(**{name: well_formed(t) for name, t in texts.items() if t}, path=engine.path)


class SubprocessWorker:
    """A worker in a child process, as vLLM needs.

    Only a new process can be given other GPUs, and only its end is sure to free all their memory.
    """

    def __init__(self, assigned: Sequence[str] | None) -> None:
        self._gpus, self._lock = assigned, threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], RemoteWorker] | None = None

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        with self._lock:
            self._child = self._child or self._start()
            remote = self._child[1]
        try:
            yield from remote.answer(job)
        except BaseException:
            self.release()  # its engine may be broken, or busy with requests that nobody wants
            raise

    def _start(self) -> tuple["subprocess.Popen[bytes]", RemoteWorker]:
        ours, theirs = Pipe()
        variables = {k: v for k, v in os.environ.items() if not k.startswith(_OF_A_LAUNCHER)}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.main({theirs.fileno()})"],
                env=variables | ({gpus.VISIBLE: ",".join(self._gpus)} if self._gpus else {}),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                start_new_session=True,  # so that its own children can be ended with it
            )
        return process, RemoteWorker(ours, "The process that runs vLLM", _with_images_by_source)

    def release(self) -> None:
        with self._lock:
            child, self._child = self._child, None
            if child is not None:
                _end_group(*child)


def _end_group(process: "subprocess.Popen[bytes]", remote: RemoteWorker) -> None:
    if remote.is_busy:
        process.terminate()
    else:  # a signal could interrupt vLLM's own cleaning up
        with suppress(OSError):
            remote.finish()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_END)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _with_images_by_source(job: Job) -> bytes:
    """The child shares this disk, so it can decode each image when its turn comes."""
    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.dispatch_table = {LazyImage: lambda image: (LazyImage, (image.source,))}
    pickler.dump(job)
    return content.getvalue()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    log_to_standard_error()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # vLLM then stops its processes itself
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    serve(Connection(descriptor), InProcessWorker(), "vLLM")
