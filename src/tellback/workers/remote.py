"""A worker in another process, at either end of a connection."""

import pickle
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection

from tellback.models.reply import Batch
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Job, Worker

_RELEASE, _FINISH = "release", "finish"


def serve(connection: Connection, worker: Worker, who: str) -> bool:
    """Answer jobs until told to finish. False if the other end went away instead."""
    try:
        while (message := connection.recv()) != _FINISH:
            if message == _RELEASE:
                worker.release()
            else:
                _answer(connection, worker, message, who)
    except (EOFError, ConnectionError):
        return False
    finally:
        worker.release()
    return True


def _answer(connection: Connection, worker: Worker, job: Job, who: str) -> None:
    try:
        for batch in worker.answer(job):
            connection.send(batch)
        connection.send(None)
    except Exception as error:
        connection.send(portable(error, who))


def portable(error: Exception, who: str) -> TellbackError:
    """Converts an error to one that any process can unpickle."""
    if isinstance(error, TellbackError):
        return type(error)(redact(str(error)))
    return RunError(redact(f"{who} failed ({type(error).__name__}: {error})."))


class RemoteWorker:
    def __init__(
        self, connection: Connection, who: str, dumps: Callable[[Job], bytes] = pickle.dumps
    ) -> None:
        self._connection, self._who, self._dumps = connection, who, dumps
        self.is_busy = False

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        self.is_busy = True
        try:
            self._connection.send_bytes(self._dumps(job))
            while isinstance(message := self._connection.recv(), dict):
                yield message
        except (EOFError, OSError):
            raise RunError(
                f"{self._who} died; the lines above may say why. Run the command again to go on."
            ) from None
        self.is_busy = False
        if message is not None:
            raise message

    def release(self) -> None:
        if not self.is_busy:
            self._connection.send(_RELEASE)

    def finish(self) -> None:
        self._connection.send(_FINISH)
