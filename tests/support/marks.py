from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest
import torch

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

_MMCV_SPEC = find_spec("mmcv")  # None on a machine with only torch
# Look for the file, because the stub satisfies any import.
COMPILED_MMCV = bool(
    _MMCV_SPEC and PathFinder.find_spec("_ext", _MMCV_SPEC.submodule_search_locations)
)
