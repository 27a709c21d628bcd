"""A child process that runs one vLLM engine.

Only a new process can be given other GPUs, and only its exit is sure to free all their memory.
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
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from tellback.models.reply import Batch
from tellback.utils.errors import InputError
from tellback.utils.logs import log_to_standard_error
from tellback.utils.media.images import LazyImage
from tellback.workers import gpus
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job
from tellback.workers.remote import RemoteWorker, serve

_SECONDS_TO_EXIT = 20
_STANDARD_ERROR = 2
# With these, vLLM's own process group would try to join the launcher's.
_LAUNCHER_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")


class VllmProcess:
    """Starts at once and imports vLLM, but uses no GPU until its engine is started."""

    def __init__(self, assigned_gpus: Sequence[str] | None) -> None:
        """Spawns the child process on these GPUs, and connects to it through a pipe."""
        parent_end, child_end = Pipe()
        variables = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_PREFIXES)}
        if assigned_gpus:
            variables[gpus.VISIBLE_DEVICES] = ",".join(assigned_gpus)
        code = f"import {__name__} as child; child.main({child_end.fileno()})"
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env=variables,
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                start_new_session=True,  # so that its own children can be ended with it
            )
        self._remote = RemoteWorker(
            parent_end, "The process that runs vLLM", _pickle_without_pixels
        )
        self._release_lock = threading.Lock()
        self._was_used = self._has_ended = False

    @property
    def is_alive(self) -> bool:
        return not self._has_ended and self._process.poll() is None

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the child's VllmSlot, and returns the result."""
        self._was_used = True
        return self._remote.call(method, *arguments)

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Yields the child's replies to a job. Ends the child on any error but an InputError."""
        try:
            yield from self._remote.answer(job)
        except InputError:
            raise
        except BaseException:
            self.release()  # its engine may be broken
            raise

    def cancel(self) -> None:
        """Asks the child to end its job after the next batch."""
        self._remote.cancel()

    def release(self) -> None:
        """Ends the process, and every process that it has started."""
        with self._release_lock:
            if self._has_ended:
                return
            self._has_ended = True
            if self._remote.is_busy or not self._was_used:
                self._process.terminate()
            else:  # a signal could interrupt vLLM's own cleaning up
                with suppress(OSError):
                    self._remote.finish()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _pickle_without_pixels(job: Job) -> bytes:
    """Pickles a job with its images as references, which the child decodes from the same disk."""
    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.dispatch_table = {LazyImage: lambda image: (LazyImage, (image.source,))}
    pickler.dump(job)
    return content.getvalue()


def _exit_with_parent(parent: int) -> None:
    """Waits until the parent process is gone, and then kills this process group."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: int) -> None:
    """Runs the child process, which serves calls and jobs on the pipe with this file descriptor."""
    # If vLLM's own processes kept the connection open, the parent could not see this one die.
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    log_to_standard_error()
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    # These imports take many seconds, which can pass while another model is still working.
    import_module("lm_eval.models.vllm_causallms")
    import_module("tellback.models.checkpoint.pretrained")
    from tellback.models.backends.vllm_loading import VllmSlot

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # vLLM then stops its processes itself
    slot = VllmSlot()
    serve(connection, InProcessWorker(slot), "vLLM", target_of_calls=slot)
