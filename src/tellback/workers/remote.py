"""Both ends of the connection to a worker in another process."""

import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tellback.models.reply import Batch
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Job, Worker

_RELEASE, _FINISH, _CANCEL = "release", "finish", "cancel"


class _Call(NamedTuple):
    method: str
    arguments: tuple[object, ...]


def serve(connection: Connection, worker: Worker, who: str, target_of_calls: object = None) -> bool:
    """Answers jobs and calls from a connection until told to finish. Returns False if the other end
    disconnects instead. `who` names this process in errors."""
    try:
        while (message := connection.recv()) != _FINISH:
            if message == _RELEASE:
                worker.release()
            elif isinstance(message, _Call):
                _serve_call(connection, target_of_calls, message, who)
            elif message != _CANCEL:  # a late cancel is ignored, since its job has ended
                _serve_job(connection, worker, message, who)
    except (EOFError, ConnectionError):
        return False
    finally:
        worker.release()
    return True


def _serve_call(connection: Connection, target: object, call: _Call, who: str) -> None:
    """Runs a method call on `target`, and sends back its result or its error."""
    try:
        result = getattr(target, call.method)(*call.arguments)
    except Exception as error:
        result = to_portable_error(error, who)
    connection.send(result)


def _serve_job(connection: Connection, worker: Worker, job: Job, who: str) -> None:
    """Runs a job, and sends back each batch of replies, and then None or the error."""
    try:
        with closing(worker.answer(job)) as batches:
            for batch in batches:
                connection.send(batch)
                if connection.poll():  # the other end has cancelled the job, or has gone away
                    break
        connection.send(None)
    except Exception as error:
        connection.send(to_portable_error(error, who))


def to_portable_error(error: Exception, who: str) -> TellbackError:
    """Converts an error to one that any process can unpickle."""
    if isinstance(error, TellbackError):
        return type(error)(redact(str(error)))
    return RunError(redact(f"{who} failed ({type(error).__name__}: {error})."))


class RemoteWorker:
    """The client of a worker that `serve` runs in another process."""

    def __init__(
        self, connection: Connection, who: str, dumps: Callable[[Job], bytes] = pickle.dumps
    ) -> None:
        self._connection, self._who, self._dumps = connection, who, dumps
        self._send_lock = threading.Lock()  # `cancel` is called from another thread
        self.is_busy = False

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Sends a job to the other process, and yields its replies or raises its error."""
        with self._exchange(self._dumps(job)):
            while isinstance(message := self._connection.recv(), dict):
                yield message
        if message is not None:
            raise message

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the object that the other end gave to `serve` as `target_of_calls`."""
        with self._exchange(pickle.dumps(_Call(method, arguments))):
            result = self._connection.recv()
        if isinstance(result, TellbackError):
            raise result
        return result

    def cancel(self) -> None:
        """Asks the other end to end its job after the next batch."""
        with self._send_lock, suppress(OSError):
            self._connection.send(_CANCEL)

    def release(self) -> None:
        """Tells the other process to free its model, unless it is busy."""
        if not self.is_busy:
            self._connection.send(_RELEASE)

    def finish(self) -> None:
        """Tells the other process to stop serving."""
        self._connection.send(_FINISH)

    @contextmanager
    def _exchange(self, message: bytes) -> Iterator[None]:
        """Sends a message. The worker counts as busy until the block has received all replies."""
        self.is_busy = True
        try:
            with self._send_lock:
                self._connection.send_bytes(message)
            yield
        except (EOFError, OSError):
            raise RunError(
                f"{self._who} died; the lines above may say why. Run the command again to go on."
            ) from None
        self.is_busy = False
