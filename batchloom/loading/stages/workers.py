"""Running per-sample code in worker processes, which torch's DataLoader provides."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

Task = TypeVar("Task")

_DEFAULT_PREFETCH_FACTOR = 2  # tasks sent ahead to each worker, as torch's DataLoader does by default


def run_in_workers(
    stage: Any, tasks: Iterator[Task], *, workers: int, prefetch: int | None, timeout: float | None
) -> Generator[tuple[Any, Task], None, None]:
    """Yield the batch `stage[task]` with its task, for each task in order. The workers end with the generator."""
    pending: deque[Task] = deque()  # sent to a worker, and not yet yielded
    read_errors: list[Exception] = []

    def send_tasks() -> Iterator[Task]:
        try:
            for task in tasks:
                pending.append(task)
                yield task
        except Exception as error:  # raised below, after the batches before it
            read_errors.append(error)

    prefetch_factor = _DEFAULT_PREFETCH_FACTOR if prefetch is None else max(1, prefetch // workers)
    pool: Any = DataLoader(
        stage,
        sampler=send_tasks(),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        timeout=0 if timeout is None else timeout,
        prefetch_factor=prefetch_factor,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    batches = iter(pool)
    try:
        for batch in batches:
            yield batch, pending.popleft()
    except RuntimeError as error:
        if str(error).startswith("DataLoader timed out"):
            raise TimeoutError(
                f"No progress for {timeout:g} s while waiting for a worker to make {pending[0]}. "
                "Check the per-sample code, or raise `timeout`."
            ) from None
        raise
    finally:
        batches._shutdown_workers()

    if read_errors:
        raise read_errors[0]


def _unchanged(batch: Any) -> Any:
    return batch
