"""A worker in a child process, as vLLM needs.

Only a new process can be given other GPUs, and only its end is sure to free all their memory.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from tellback.models.reply import Batch
from tellback.utils.logs import log_to_standard_error
from tellback.utils.media.images import LazyImage
from tellback.workers import gpus
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job
from tellback.workers.remote import RemoteWorker, serve

_SECONDS_TO_END = 20
_STANDARD_ERROR = 2
# With these, vLLM's own process group would try to join the launcher's.
_OF_A_LAUNCHER = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")


class SubprocessWorker:
    def __init__(self, own_gpus: Sequence[str] | None) -> None:
        self._gpus, self._lock = own_gpus, threading.Lock()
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
