"""Error handling in the inference backends."""

import pytest
import torch

from s2anet.apis.backends.exported import ExportedBackend, Session
from s2anet.apis.backends.loading import load_backend
from s2anet.errors import UserError


def test_exported_backend_allocation_failure_raises_out_of_memory():
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail

    def build_failing_backend(message):
        def raise_failure(*_):
            raise Fail(message)

        session = Session(raise_failure, None, "onnxruntime")
        return ExportedBackend(None, None, [], None, session, {})

    images = torch.zeros(1, 3, 8, 8)
    with pytest.raises(torch.OutOfMemoryError):
        build_failing_backend("Failed to allocate memory for requested buffer")._run_graph(images)
    with pytest.raises(Fail):
        build_failing_backend("something else")._run_graph(images)


def test_load_backend_pt2_file_names_torch_export():
    with pytest.raises(UserError, match=r"model\.pt2 is for torch\.export\.load"):
        load_backend("model.pt2")
