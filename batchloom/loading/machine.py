"""Which rank this process is, and how many cores it may use."""

import functools
import math
import os
from pathlib import Path

import torch.distributed

from batchloom.errors import check_integer

_MAX_THREADS = 16  # beyond this, the share of the work that holds the GIL leaves nothing to gain


def is_distributed() -> bool:
    """Whether this process belongs to a running process group."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size, checked. What is None comes from `torch.distributed`, or means one process."""
    check_integer("rank", rank, least=0, optional=True)
    check_integer("world_size", world_size, optional=True)
    if world_size is None:
        world_size = torch.distributed.get_world_size() if is_distributed() else 1

    if rank is None:
        if world_size > 1 and not is_distributed():
            raise ValueError(f"world_size={world_size} needs a `rank`, as torch.distributed is not running.")
        rank = torch.distributed.get_rank() if world_size > 1 else 0

    if rank >= world_size:
        raise ValueError(f"rank={rank} must be less than world_size={world_size}.")
    return rank, world_size


def default_threads(ranks_on_node: int | None = None) -> int:
    """The number of reader threads for this rank: its share of the cores that the node's ranks may use."""
    if ranks_on_node is None:
        ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    all_cores = os.cpu_count()
    if all_cores is None:
        all_cores = 1
    allowed_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cores

    # Slurm pins each task to cores of its own, which are then not shared out again.
    is_slurm_task = "SLURM_CPUS_PER_TASK" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ
    has_own_cores = is_slurm_task and allowed_cores < all_cores
    share_of_cores = allowed_cores if has_own_cores else allowed_cores / ranks_on_node
    share_of_quota = cpu_quota() / ranks_on_node

    threads = math.ceil(min(share_of_cores, share_of_quota))
    return max(1, min(threads, _MAX_THREADS))


@functools.cache
def cpu_quota() -> float:
    """The cores' worth of time that this container or job may use. It is read once, as that takes a dozen files."""
    return least_quota(root=Path("/sys/fs/cgroup"), membership=Path("/proc/self/cgroup"))


def least_quota(root: Path, membership: Path) -> float:
    """The least limit of the cgroups that `membership` lists, in cores, or infinity."""
    quota = math.inf
    for cgroup in _cgroups_and_parents(membership):
        version_1 = root / "cpu" / cgroup
        version_2 = root / cgroup
        quota = min(quota, _read_quota(version_1 / "cpu.cfs_quota_us", version_1 / "cpu.cfs_period_us"))
        quota = min(quota, _read_quota(version_2 / "cpu.max"))
    return quota


def _cgroups_and_parents(membership: Path) -> set[Path]:
    """All cgroups whose limits apply to this process, as paths from the root cgroup."""
    try:
        lines = membership.read_text().splitlines()  # each is "number:controllers:path"
        own_cgroups = [Path(line.split(":", 2)[2].strip("/")) for line in lines]
    except (OSError, IndexError):
        own_cgroups = []

    cgroups = {Path(), *own_cgroups}
    for cgroup in own_cgroups:
        cgroups.update(cgroup.parents)
    return cgroups


def _read_quota(*files: Path) -> float:
    """The limit in cores, from files that together hold the time allowed and the period in which it is allowed."""
    try:
        text = " ".join(file.read_text() for file in files)
        allowed, period = map(int, text.split())
    except (OSError, ValueError):  # absent, or "max"
        return math.inf
    return allowed / period if allowed > 0 else math.inf
