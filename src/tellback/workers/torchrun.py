"""Data parallelism under `torchrun` or `accelerate launch`.

Rank 0 runs the command and owns the folder, and the other ranks answer the shards that it sends.
There is no process group, because models load lazily and a collective would then hang.
"""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener

from tellback.utils.logs import redirect_stdout_to_stderr
from tellback.workers import gpus
from tellback.workers.job import Worker
from tellback.workers.local import LocalWorker
from tellback.workers.remote import RemoteWorker, serve
from tellback.workers.team import Team

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def is_launched() -> bool:
    """Returns whether this process is one of several ranks that torchrun has started."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def join_launched_team() -> Iterator[Worker | None]:
    """Yields the team of all ranks on rank 0. Other ranks serve jobs, and then yield None."""
    from torch.distributed.rendezvous import rendezvous

    device = None
    if all_gpus := gpus.list_visible():
        local_rank_and_size = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        os.environ[gpus.VISIBLE_DEVICES], device = (
            ",".join(gpus.assign_to_rank(all_gpus, *local_rank_and_size)),
            "cuda",
        )
    store, rank, world_size = next(rendezvous("env://"))
    for name in _LAUNCHER_VARIABLES:  # or the harness would start a process group of its own
        os.environ.pop(name, None)
    host = os.environ["MASTER_ADDR"]
    if rank:
        port, key = store.get("tellback").decode().split()
        with (
            Client((host, int(port)), authkey=key.encode()) as connection,
            redirect_stdout_to_stderr(),
        ):
            if not serve(connection, LocalWorker(device), f"Rank {rank}"):
                sys.exit(1)  # rank 0 failed, and has said why
        yield None
        return
    key = secrets.token_hex(16)
    with Listener((host, 0), backlog=world_size, authkey=key.encode()) as listener:
        store.set("tellback", f"{listener.address[1]} {key}")
        others = [RemoteWorker(listener.accept(), "A rank") for _ in range(world_size - 1)]
        yield Team([LocalWorker(device), *others])
        for other in others:
            other.finish()
