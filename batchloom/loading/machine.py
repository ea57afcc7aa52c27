"""Which rank this process is, and how many cores it may use."""

import math
import os
from pathlib import Path

import torch.distributed

from batchloom.errors import check_integer

_MAX_THREADS = 16  # beyond this, the share of the work that holds the GIL leaves nothing to gain


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    check_integer("rank", rank, least=0, optional=True)
    check_integer("world_size", world_size, optional=True)
    if world_size is None:
        world_size = torch.distributed.get_world_size() if is_distributed() else 1
    if rank is None and world_size > 1 and not is_distributed():
        raise ValueError(f"world_size={world_size} needs a `rank`, as torch.distributed is not running.")
    if rank is None:
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be less than world_size={world_size}.")
    return rank, world_size


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that a container or job may use: the least of its cgroups' limits."""
    try:
        groups = [line.split(":", 2)[2].strip("/") for line in membership.read_text().splitlines()]
    except (OSError, IndexError):
        groups = []
    quota = math.inf
    for folder in {parent for group in ("", *groups) for parent in (Path(group), *Path(group).parents)}:
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([root / folder / "cpu.max"], version_1):
            try:
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
            except (OSError, ValueError):  # absent, or "max"
                continue
            quota = min(quota, allowed / period) if allowed > 0 else quota
    return quota


def default_threads(ranks_on_node: int | None = None) -> int:
    """This rank's share of the cores."""
    if ranks_on_node is None:
        ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    # Slurm pins each task to cores of its own, which are then not shared again.
    own = "SLURM_CPUS_PER_TASK" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ and allowed < cores
    share = min(allowed if own else allowed / ranks_on_node, cpu_quota() / ranks_on_node)
    return max(1, min(_MAX_THREADS, math.ceil(share)))
