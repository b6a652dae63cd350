"""Traces eager calls of a function, to find what a CUDA graph of it would compute incorrectly.

A graph replays kernels and runs no Python. So it cannot read a value back, upload one, or follow a
Python number that changes.
"""

import pickle
import random
import traceback
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from s2anet.progress import get_read_count

# Operators whose result, or its shape, the host must read from the device.
READ_OPERATORS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "nms"),
}
TORCH_DIRECTORY = str(Path(torch.__file__).parent)


class OperatorTrace(TorchDispatchMode):
    """A dispatch mode that records each operator with its tensor shapes and Python arguments.

    Attributes:
        obstacle: why the recorded code cannot be captured, or None.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[Any]]] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            name = func.overloadpacket.__name__
            self.calls.append((name, list(map(_describe_argument, tree_leaves((args, kwargs))))))
            if self.obstacle is None and (action := _find_transfer(name, args, result)):
                self.obstacle = f"{_locate_caller()} {action}"
        return result

    def find_difference(self, other: "OperatorTrace") -> str | None:
        """Describe the first difference from the trace `other`, or return None if there is none."""
        for first, second in zip_longest(self.calls, other.calls):
            if first != second:
                return f"the call of {(first or second)[0]} changes from one step to the next"
        return None


def trace_call(function: Callable[[], Any], model: nn.Module) -> tuple[Any, OperatorTrace]:
    """Call `function`, and return its result and its trace.

    A change in the Python state of `model` or of a random generator counts as an obstacle.
    """
    before = _snapshot_python_state(model)
    with OperatorTrace() as trace:
        result = function()
    after = _snapshot_python_state(model)
    changes = (message for message, value in after.items() if before.get(message) != value)
    trace.obstacle = trace.obstacle or next(changes, None)
    return result, trace


def _describe_argument(value: Any) -> Any:
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else repr(value)


def _find_transfer(name: str, args: Any, result: Any) -> str | None:
    """Describe the host-device transfer of operator `name` with `args` and `result`, if any."""
    has_mask = name in ("index", "index_put", "index_put_") and any(
        index is not None and index.dtype == torch.bool for index in args[1]
    )
    if name in READ_OPERATORS or has_mask:
        return f"reads a value back from the device ({name})"
    if name == "lift_fresh" and (result.ndim > 0 or not result.is_cpu):
        return "makes a tensor from Python values"
    source = args[1] if name == "copy_" else args[0] if name == "_to_copy" else None
    if isinstance(source, Tensor) and source.device != result.device:
        return f"copies a tensor from {source.device} to {result.device}"
    return None


def _locate_caller() -> str:
    frames = reversed(traceback.extract_stack())
    callers = (f for f in frames if not f.filename.startswith((TORCH_DIRECTORY, __file__)))
    caller = next(callers, None)
    return f"{caller.filename}:{caller.lineno}" if caller else "the backward pass"


def _snapshot_python_state(model: nn.Module) -> dict[str, Any]:
    """Return the state's values, each keyed by the message that reports its change."""
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    is_on_cpu = next(model.parameters()).is_cpu  # torch's CPU generator is then the device's
    state: dict[str, Any] = {
        "the model calls run_progress()": get_read_count(),
        "the model draws random numbers on the host": pickle.dumps(generators[: 3 - is_on_cpu]),
    }
    for path, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            if isinstance(value, int | float):
                state[f"{path}.{name} changes in each step"] = repr(value)
    return state
