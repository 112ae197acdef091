"""How much of its host's memory a rank may pin for `train.offload`."""

import collections
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packing.core.errors import PackingError
from packing.model.agreement import gather_from_ranks

_SHARE_OF_AVAILABLE = 0.9  # pinned memory cannot be swapped out, and the data's actors and the saving need some too
# For each version of cgroups: the folder below the mount, the files of the limit and of the usage, and the line of
# memory.stat that counts the cache which would give way.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@dataclass(frozen=True)
class HostMemory:
    available: int  # bytes
    ranks: int  # that share them

    @classmethod
    def of_the_ranks(cls) -> "HostMemory":
        """Return the host that has the least for each of its ranks. Every rank calls it."""
        all_ranks = gather_from_ranks((socket.gethostname(), available_bytes()))
        ranks_on = collections.Counter(host for host, _ in all_ranks)
        hosts = [cls(available, ranks_on[host]) for host, available in all_ranks]
        return min(hosts, key=lambda host: host.bytes_per_rank)

    @property
    def bytes_per_rank(self) -> float:
        return _SHARE_OF_AVAILABLE * self.available / self.ranks

    def require(self, rank_bytes: int) -> None:
        """Raise unless each rank can pin this much."""
        if rank_bytes <= self.bytes_per_rank:
            return
        needed = f"{self.ranks * rank_bytes / 1e9:,.1f} GB of host memory"
        if self.ranks > 1:
            needed += f" ({rank_bytes / 1e9:,.1f} for each of a node's {self.ranks} workers)"
        raise PackingError(
            f"train.offload=true needs {needed}, and may take {_SHARE_OF_AVAILABLE:.0%} of the "
            f"{self.available / 1e9:,.1f} GB that are available. Lower data.seq_len or train.forward_tokens, raise "
            "train.sequence_parallel, or give the node or its container more memory."
        )


def available_bytes(proc: Path = Path("/proc"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how much more memory this process can take, within the machine's and its cgroups' limits."""
    on_the_machine = 1024 * _number_in(proc / "meminfo", "MemAvailable:")
    if not on_the_machine:  # this is not Linux
        on_the_machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min([on_the_machine, *_room_in_cgroups(proc, mount)]), 0)


def _room_in_cgroups(proc: Path, mount: Path) -> Iterator[int]:
    """Yield what is left below each limit, of this process's cgroup and of those above it."""
    lines = []
    with suppress(OSError):
        lines = (proc / "self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        below_mount, limit_file, usage_file, cache_line = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):  # in a container, the mount itself may be the container's group
            folder = mount / below_mount / ancestor
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                yield limit - usage + _number_in(folder / "memory.stat", cache_line)


def _number_in(file: Path, name: str) -> int:
    """Return the number on the line that begins with `name`, or 0 if there is none."""
    with suppress(OSError):
        for line in file.read_text().splitlines():
            if line.startswith(f"{name} "):
                return int(line.split()[1])
    return 0
