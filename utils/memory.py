"""How much main memory this process may still use."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT, PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_memory() -> int:
    """Returns the free bytes of the machine, or fewer if a container or a Slurm job has a limit."""
    available = int(psutil.virtual_memory().available)
    for folder in _list_cgroups():
        with suppress(OSError, ValueError, KeyError):  # a group without a limit has "max"
            limit = int((folder / "memory.max").read_text())
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            available = min(available, limit - int(usage["anon"]) - int(usage["shmem"]))
    return available


def _list_cgroups() -> list[Path]:
    """Lists this process's control group (cgroup v2) and those above it, whose limits all apply."""
    with suppress(OSError):
        for line in PROCESS_CGROUP_FILE.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [CGROUP_ROOT / group for group in (own, *own.parents)]
    return []
