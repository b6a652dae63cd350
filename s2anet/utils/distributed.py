"""Communication between ranks on the CPU, with a timeout of days.

The default process group times out after ten minutes. That suits a training step, but not ranks
that wait while rank 0 evaluates or writes tiles. A rank that exits is still detected immediately.

Exported models use this module, so it must not import mmengine.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import chain, zip_longest
from typing import Any, TypeVar

import torch
from torch import distributed

from s2anet.errors import UserError

T = TypeVar("T")
GROUP_TIMEOUT = timedelta(days=30)
LOCAL_RANK_VARIABLES = {"slurm": "SLURM_LOCALID", "mpi": "OMPI_COMM_WORLD_LOCAL_RANK"}


def select_gpu(task_index: int) -> int:
    """Return the GPU index for the task with `task_index` on its node.

    Under `--gpus-per-task=1` each task sees a single GPU, with index 0.
    """
    gpu_count = torch.cuda.device_count()
    if 1 < gpu_count <= task_index:
        raise UserError(f"task {task_index} of this node needs a GPU, and torch sees {gpu_count}")
    return task_index if gpu_count > 1 else 0


@contextmanager
def open_torchrun_group() -> Iterator[tuple[int, int]]:
    """Join a gloo group of torchrun's processes, if any, and yield `(rank, world_size)`."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield 0, 1
        return
    distributed.init_process_group("gloo", timeout=GROUP_TIMEOUT)
    try:
        _get_cpu_group()  # creating it is a collective call, so do it while the ranks are in step
        yield distributed.get_rank(), distributed.get_world_size()
    finally:
        _create_cpu_group.cache_clear()
        distributed.destroy_process_group()


def synchronize_ranks() -> None:
    """Block until every rank has called this function."""
    if _has_multiple_ranks():
        distributed.barrier(_get_cpu_group())


def broadcast_from_rank_zero(value: T) -> T:
    """Return rank 0's `value` on every rank."""
    values = [value]
    if _has_multiple_ranks():
        distributed.broadcast_object_list(values, 0, _get_cpu_group(), torch.device("cpu"))
    return values[0]


def gather_samples(rank_results: list[T], sample_count: int) -> list[T]:
    """Gather the results of all ranks in sample order.

    Args:
        rank_results: this rank's results, for the samples `[rank::world_size]`.
        sample_count: the number of samples without the sampler's padding.

    Returns:
        `sample_count` results on rank 0, and an empty list on other ranks.
    """
    if not _has_multiple_ranks():
        return rank_results[:sample_count]
    gathered: list[Any] | None = None
    if distributed.get_rank() == 0:
        gathered = [None] * distributed.get_world_size()
    distributed.gather_object(rank_results, gathered, 0, _get_cpu_group())
    interleaved = chain.from_iterable(zip_longest(*gathered or ()))
    return [result for result in interleaved if result is not None][:sample_count]


def leave_group() -> None:
    """Synchronize the ranks, and destroy the process group at exit.

    The program may run another command first. NCCL warns if the group is never destroyed.
    """
    synchronize_ranks()
    atexit.register(_destroy_group)


def _destroy_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _has_multiple_ranks() -> bool:
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return is_initialized and distributed.get_world_size() > 1


def _get_cpu_group() -> Any:
    return _create_cpu_group(distributed.group.WORLD)


@cache
def _create_cpu_group(default_group: Any) -> Any:
    """`default_group` is the cache key: a new default group needs a new CPU group."""
    return distributed.new_group(backend="gloo", timeout=GROUP_TIMEOUT)
