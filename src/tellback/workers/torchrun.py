"""Data parallelism under `torchrun` or `accelerate launch`.

Rank 0 runs the command and owns the folder; the others answer the shares that it sends. No process
group is made, because models load only when needed and a collective would then wait for ever.
"""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Listener

from tellback.utils.logs import output_diverted
from tellback.workers import gpus
from tellback.workers.job import Worker
from tellback.workers.local import LocalWorker
from tellback.workers.remote import RemoteWorker, serve
from tellback.workers.team import Team

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def launched_team() -> Iterator[Worker | None]:
    """The team on rank 0. Other ranks serve until the end, and then get None."""
    from torch.distributed.rendezvous import rendezvous

    device = None
    if all_gpus := gpus.list_visible():
        place = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        os.environ[gpus.VISIBLE_DEVICES], device = (
            ",".join(gpus.assign_to_rank(all_gpus, *place)),
            "cuda",
        )
    store, rank, world_size = next(rendezvous("env://"))
    for name in _LAUNCHER_VARIABLES:  # or the harness would start a process group of its own
        os.environ.pop(name, None)
    host = os.environ["MASTER_ADDR"]
    if rank:
        port, key = store.get("tellback").decode().split()
        with Client((host, int(port)), authkey=key.encode()) as connection, output_diverted():
            if not serve(connection, LocalWorker(device), f"Rank {rank}"):
                sys.exit(1)  # rank 0 failed, and has said why
        yield None
        return
    key = secrets.token_hex(16)
    with ExitStack() as stack:
        listener = stack.enter_context(
            Listener((host, 0), backlog=world_size, authkey=key.encode())
        )
        store.set("tellback", f"{listener.address[1]} {key}")
        others = [RemoteWorker(listener.accept(), "A rank") for _ in range(world_size - 1)]
        yield Team([LocalWorker(device), *others])
        for other in others:
            other.finish()
