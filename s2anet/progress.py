"""The training run's progress, for hooks, losses and transforms that depend on it."""

from ctypes import c_double
from multiprocessing.sharedctypes import RawValue

_progress = c_double(0)
_read_count = 0


def run_progress() -> float:
    """Return the completed fraction of the run's steps or time, from 0 to 1; 0 outside a run.

    A data worker reads the current value, although the model gets its batch a few steps later.
    """
    global _read_count
    _read_count += 1
    return _progress.value


def get_read_count() -> int:
    """Return the number of calls to `run_progress`, whose result a CUDA graph would freeze."""
    return _read_count


def set_run_progress(fraction: float) -> None:
    """Set the `fraction` that `run_progress` returns."""
    _progress.value = fraction


def share_progress(shared_value: c_double | None = None) -> c_double:
    """Move the progress value to shared memory, and return it.

    A worker process passes the `shared_value` that this function returned to its parent.
    """
    global _progress
    if shared_value is not None:
        _progress = shared_value
    elif _progress._b_needsfree_:  # the value is still in this process's private memory
        _progress = RawValue(c_double, _progress.value)
    return _progress
