"""Runs a function of tensors eagerly until it is safe to capture, and then replays it."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from s2anet.engine.step.trace import OperatorTrace, trace_call

GRAPH_DEVICE_TYPE = "cuda"
MAX_GRAPHS = 64  # further input shapes run eagerly
MAX_SETUP_SHAPES = 8  # where shapes keep changing, an eager call is an ordinary step


@cache
def _get_stream(device: torch.device, name: str) -> torch.cuda.Stream:
    """Return the stream of the `GraphCache` called `name`.

    Each has its own, because freeing a graph may free its stream's cuBLAS workspace.
    """
    return torch.cuda.Stream(device)


@contextmanager
def use_step_stream(device: torch.device, name: str = "step") -> Iterator[None]:
    """Run on the capture stream `name` of `device`, ordered with the current stream's work.

    Autograd accumulates a weight's gradient on the stream that first used the weight, and the
    default stream cannot join a capture.
    """
    if device.type != "cuda":
        yield
        return
    outer, stream = torch.cuda.current_stream(device), _get_stream(device, name)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


def _recover_from_failed_capture(device: torch.device, pool: Any) -> None:
    """If CUDA rejects a graph, torch leaves its allocator and its generator in capture mode."""
    with suppress(RuntimeError):  # the capture has already ended if Python raised the error
        torch._C._cuda_endAllocateToPool(device.index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)  # a capture that succeeds resets the generator


class CapturedGraph(NamedTuple):
    """A CUDA graph with the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any


class GraphCache:
    """One CUDA graph for each key and shape of the inputs. On a CPU it checks, and never captures.

    The first call with each shape runs eagerly, so that libraries can allocate and tune. Two more
    are traced before anything is captured. Every call has its side effects exactly once.

    Args:
        model: its Python state must not change in a call.
        name: "step" or "optimizer", for its stream and its message.
        log_message: called once, with the reason, if capture is disabled.

    Attributes:
        is_verified: two traced calls were identical, and had no obstacle.
        setup_seconds: the time of the calls that warmed up, traced or captured.
    """

    def __init__(self, model: nn.Module, name: str, log_message: Callable[[str], None]) -> None:
        self._model, self._name, self._log_message = model, name, log_message
        self._device = next(model.parameters()).device
        self.is_enabled, self.is_verified = True, False
        self.setup_seconds = 0.0
        self._warm_keys: set[Hashable] = set()
        self._traces: dict[Hashable, OperatorTrace] = {}
        self._graphs: dict[Hashable, CapturedGraph] = {}
        self._pool_bytes = 0

    def run(self, function: Callable[[Any], Any], inputs: Any, key: Hashable = None) -> Any:
        """Return `function(inputs)`. The inputs and the result are nested tensors.

        Args:
            key: identifies everything that `function` depends on, other than tensors.
        """
        leaves = [leaf for leaf in tree_leaves(inputs) if leaf is not None]
        key = key, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if key in self._graphs:
            graph = self._graphs[key]
            for static, leaf in zip(graph.inputs, leaves, strict=True):
                static.copy_(leaf)
            return self._replay_graph(graph)
        has_capacity = self._device.type == GRAPH_DEVICE_TYPE and len(self._graphs) < MAX_GRAPHS
        is_ready = self.is_enabled and self.is_verified and key in self._warm_keys
        start_time = time.monotonic()
        if is_ready and has_capacity and self._try_capture(function, inputs, key):
            self.setup_seconds += time.monotonic() - start_time
            return self._replay_graph(self._graphs[key])
        self.release_if_memory_is_low()
        with use_step_stream(self._device, self._name):
            if key not in self._warm_keys:
                output = function(inputs)
                self._warm_keys.add(key)
            elif self.is_enabled and not self.is_verified:
                output = self._run_traced(function, inputs, key)
            else:
                return function(inputs)
        if len(self._warm_keys) <= MAX_SETUP_SHAPES:
            self.setup_seconds += time.monotonic() - start_time
        return output

    def disable(self, reason: str) -> None:
        """Run every later call eagerly, and log `reason` once."""
        if self.is_enabled:
            self._log_message(f"The {self._name} runs without a CUDA graph, because {reason}.")
        self.is_enabled = False
        self.release_graphs()

    def release_graphs(self) -> None:
        """Free the graphs' memory. Each is captured again after one more eager call."""
        self._graphs.clear()
        self._warm_keys.clear()
        self._pool_bytes = 0

    def release_if_memory_is_low(self) -> None:
        """Release the graphs if they hold more memory than is free. Eager work may need as much."""
        if self._graphs and torch.cuda.mem_get_info(self._device)[0] < self._pool_bytes:
            self.release_graphs()

    def reset_verification(self) -> None:
        """Discard the graphs and traces, because the function may have changed."""
        self.release_graphs()
        self._traces.clear()
        self.is_verified = False

    def _run_traced(self, function: Callable[[Any], Any], inputs: Any, key: Hashable) -> Any:
        output, trace = trace_call(lambda: function(inputs), self._model)
        first = self._traces.setdefault(key, trace)
        if obstacle := trace.obstacle or trace.find_difference(first):
            self.disable(obstacle)
        elif first is not trace:
            self.is_verified = True
            self._traces.clear()
        return output

    def _try_capture(self, function: Callable[[Any], Any], inputs: Any, key: Hashable) -> bool:
        inputs, graph = tree_map_only(Tensor, Tensor.clone, inputs), torch.cuda.CUDAGraph()
        # Graphs may share memory in any order, because their outputs are copied immediately.
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        pool, stream = pool or torch.cuda.graph_pool_handle(), _get_stream(self._device, self._name)
        torch.cuda.empty_cache()
        reserved_bytes = torch.cuda.memory_reserved(self._device)
        try:
            # "thread_local" lets other threads pin batches and upload tiles meanwhile.
            with (
                use_step_stream(self._device, self._name),
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            ):
                output = function(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            _recover_from_failed_capture(self._device, pool)
            self.disable(f"its capture failed ({cause})")
            return False
        self._pool_bytes += torch.cuda.memory_reserved(self._device) - reserved_bytes
        leaves = [leaf for leaf in tree_leaves(inputs) if leaf is not None]
        self._graphs[key] = CapturedGraph(graph, leaves, output)
        return True

    def _replay_graph(self, graph: CapturedGraph) -> Any:
        graph.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, graph.output)
