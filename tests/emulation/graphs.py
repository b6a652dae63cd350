"""Emulates CUDA graphs on a CPU: a capture changes no value, and a replay runs no Python."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class EmulatedGraph(TorchDispatchMode):
    """Records each operator with references to its input and output tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.snapshots = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for tensor in list_tensors((args, kwargs)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.snapshots:
                self.snapshots[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler" and not func.is_view:
            self.calls.append((func, args, kwargs or {}, list_tensors(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, list_tensors(func(*args, **kwargs)), strict=True):
                output.copy_(value)

    def pool(self):
        return 1


@contextmanager
def capture_graph(graph, pool, stream, capture_error_mode):
    with graph:
        yield
    for storage, snapshot in graph.snapshots.values():
        storage.copy_(snapshot)


def emulate_graphs(monkeypatch):
    monkeypatch.setattr("s2anet.engine.step.graphs.GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr("s2anet.engine.step.graphs._get_stream", lambda device, name: None)
    for name, replacement in {
        "CUDAGraph": EmulatedGraph,
        "graph": capture_graph,
        "graph_pool_handle": lambda: 1,
        "memory_reserved": lambda device: 0,
        "mem_get_info": lambda device: (0, 0),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
