"""Statistics of torch.profiler events: operator calls, launches, synchronizations and times."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

CUDA_SYNC_CALLS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaMemcpy")
# On a CPU, count the operators that would synchronize a GPU to read a value.
SYNC_OPERATORS = ("aten::_local_scalar_dense", "aten::nonzero")


def create_profiler(device: torch.device) -> profile:
    """Return a profiler for the CPU and `device`."""
    gpu_activities = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    return profile(activities=[ProfilerActivity.CPU, *gpu_activities])


def _iter_callers(event: Any) -> Iterator[str]:
    while event := event.cpu_parent:
        yield event.name


def count_operator_calls(events: Iterable[Any]) -> int:
    """Count the operator calls in `events` from Python or autograd, but not from ATen itself."""
    return sum(
        event.name.startswith(("aten::", "s2anet::"))
        and not any(name.startswith("aten::") for name in _iter_callers(event))
        for event in events
    )


def select_device_events(events: Iterable[Any]) -> list[Any]:
    """Return the kernels, copies and fills among `events`."""
    return [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]


def count_synchronizations(events: Iterable[Any], device: torch.device) -> int:
    """Count the `events` in which the host waits for `device`."""
    names = CUDA_SYNC_CALLS if device.type == "cuda" else SYNC_OPERATORS
    return sum(event.name in names for event in events)


def sum_time_by_kernel(events: Iterable[Any]) -> Counter[str]:
    """Return the microseconds of `events` in each kernel."""
    times: Counter[str] = Counter()
    for event in select_device_events(events):
        times[event.name] += event.device_time
    return times


def sum_time_by_s2anet_operator(events: Iterable[Any], device: torch.device) -> Counter[str]:
    """Return the microseconds on `device` in each `torch.ops.s2anet` operator and its callees."""
    times: Counter[str] = Counter()
    for event in events:
        if event.name.startswith("s2anet::") and event.device_type == DeviceType.CPU:
            is_gpu = device.type == "cuda"
            if not any(name.startswith("s2anet::") for name in _iter_callers(event)):
                times[event.name] += event.device_time_total if is_gpu else event.cpu_time_total
    return times
