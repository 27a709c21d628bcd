"""Data parallelism under `torchrun` or `accelerate launch`.

Rank 0 runs the command and owns the folder; the others answer the shares that it sends. No process
group is made, because models load only when needed and a collective would then wait for ever.
"""

import os
import pickle
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Connection, Listener

from tellback.models.reply import Batch
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker
from tellback.workers.team import Team

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_RELEASE, _FINISH = "release", "finish"


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def launched_team() -> Iterator[Worker | None]:
    """The team on rank 0. Other ranks serve until the end, and then get None."""
    import torch
    from torch.distributed.rendezvous import rendezvous

    store, rank, world_size = next(rendezvous("env://"))
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else None
    for name in _LAUNCHER_VARIABLES:  # or the harness would start a process group of its own
        os.environ.pop(name, None)
    host = os.environ["MASTER_ADDR"]
    if rank:
        port, key = store.get("tellback").decode().split()
        with Client((host, int(port)), authkey=key.encode()) as connection:
            _serve(connection, LocalWorker(device), rank)
        yield None
        return
    key = secrets.token_hex(16)
    with ExitStack() as stack:
        listener = stack.enter_context(
            Listener((host, 0), backlog=world_size, authkey=key.encode())
        )
        store.set("tellback", f"{listener.address[1]} {key}")
        connections = [listener.accept() for _ in range(world_size - 1)]
        yield Team([LocalWorker(device), *map(_RankWorker, connections)])
        for connection in connections:
            connection.send(_FINISH)


def _serve(connection: Connection, worker: LocalWorker, rank: int) -> None:
    while True:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            sys.exit(1)  # rank 0 failed, and has said why
        if message == _FINISH:
            return
        if message == _RELEASE:
            worker.release()
            continue
        try:
            for batch in worker.answer(message):
                connection.send(batch)
            connection.send(None)
        except Exception as error:
            connection.send(portable(error, f"Rank {rank}"))


def portable(error: Exception, who: str) -> TellbackError:
    """An error that any process can unpickle."""
    if isinstance(error, TellbackError):
        return type(error)(redact(str(error)))
    return RunError(redact(f"{who} failed ({type(error).__name__}: {error})."))


class _RankWorker:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._busy = connection, False

    def answer(self, job: Job) -> Iterator[Batch]:
        self._busy = True
        try:
            self._connection.send_bytes(pickle.dumps(job))
            while (batch := self._connection.recv()) is not None:
                if isinstance(batch, Exception):
                    raise batch
                yield batch
        except (EOFError, ConnectionError):
            raise RunError("A rank died. Run the same command again to go on.") from None
        self._busy = False

    def release(self) -> None:
        if not self._busy:
            self._connection.send(_RELEASE)
