"""Checkpoint loaders for mmengine's `CheckpointLoader`: files, URLs and the Hugging Face hub.

Files and URLs are unpickled under `weights_only=True`, with a short allow-list for the
`HistoryBuffer` objects and NumPy arrays that mmengine stores. Importing this module registers
the `hf://` scheme.
"""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from urllib.parse import urlparse

import mmengine
import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.utils import digit_version
from torch import Tensor

from s2anet.compat.legacy_format import is_legacy_checkpoint, repack_as_zip
from s2anet.errors import UserError

HISTORY_BUFFER_METHODS = ("min", "max", "mean", "current")


def load_checkpoint_file(filename: str, map_location: Any = None) -> Any:
    """Load the checkpoint file `filename` onto `map_location`, with restricted unpickling."""
    path = Path(filename).expanduser()
    with torch.serialization.safe_globals(_get_safe_globals()):
        try:
            return torch.load(path, map_location, weights_only=True)
        except UnpicklingError:
            if not is_legacy_checkpoint(path):
                raise
        return torch.load(repack_as_zip(path.read_bytes()), map_location, weights_only=True)


def load_checkpoint_url(url: str, map_location: Any = "cpu") -> Any:
    """Download `url` and load it onto `map_location`, with restricted unpickling."""
    with torch.serialization.safe_globals(_get_safe_globals()), suppress(UnpicklingError):
        return torch.hub.load_state_dict_from_url(url, map_location=map_location, weights_only=True)
    # The downloaded file may have the legacy format. If not, this raises the same error.
    cached_file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    return load_checkpoint_file(str(cached_file), map_location)


@CheckpointLoader.register_scheme("hf://", force=True)
def load_from_hub(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Return the state dict of a hub model on the CPU, without its ImageNet classifier.

    `filename` is `hf://OWNER/MODEL`. For a truncated backbone, a suffix such as
    `?without=layer3,layer4` excludes more modules.
    """
    import safetensors.torch
    from huggingface_hub import hf_hub_download

    repository, _, excluded_modules = filename.removeprefix("hf://").partition("?without=")
    excluded_prefixes = tuple(f"{module}." for module in ("fc", *excluded_modules.split(",")))
    try:
        path = hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # the types depend on the hub's version and its HTTP library
        raise UserError(
            f"cannot download {filename} ({str(error).strip().splitlines()[0]}). Set "
            "model.backbone.init_cfg.checkpoint to another hf:// model or to a local file."
        ) from error
    state_dict = safetensors.torch.load_file(path)
    return {k: v for k, v in state_dict.items() if not k.startswith(excluded_prefixes)}


def patch_checkpoint_loaders() -> None:
    """Replace mmengine's URL loader, and its file loader before mmengine 0.11.

    The file loader of those releases cannot open mmengine's checkpoints under torch's default of
    `weights_only=True`. A loader that another package has registered is never replaced.
    """
    loaders: dict[str, Any] = dict.fromkeys(("http://", "https://"), load_checkpoint_url)
    if digit_version(mmengine.__version__) < (0, 11):
        loaders[""] = load_checkpoint_file
    for prefix, loader in loaders.items():
        with suppress(AttributeError, LookupError, TypeError):  # `_schemes` is private
            if CheckpointLoader._schemes[prefix].__module__.startswith("mmengine."):
                CheckpointLoader.register_scheme(prefix, loader, force=True)


def register_torchvision_fallback() -> None:
    """Load `torchvision://NAME` from timm's copy on the hub if torchvision is not installed."""
    if find_spec("torchvision") is None:
        CheckpointLoader.register_scheme("torchvision://", _load_timm_copy, force=True)


def _load_timm_copy(filename: str, map_location: Any = None) -> Any:
    name = filename.removeprefix("torchvision://")
    return CheckpointLoader.load_checkpoint(f"hf://timm/{name}.tv_in1k", map_location)


def _get_safe_globals() -> list[Any]:
    builders = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.int8().__reduce__()[0]}
    return [
        HistoryBuffer,
        (_get_history_buffer_method, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
        # NumPy 1 and NumPy 2 pickle the same functions under different module names.
        *(
            (builder, f"numpy.{core}.multiarray.{name}")
            for name, builder in builders.items()
            for core in ("core", "_core")
        ),
    ]


def _get_history_buffer_method(owner: object, name: str) -> Any:
    """Act as a restricted `getattr`, through which `HistoryBuffer` pickles its methods."""
    if owner is not HistoryBuffer or name not in HISTORY_BUFFER_METHODS:
        raise ValueError(f"Unsupported global: GLOBAL getattr({owner!r}, {name!r})")
    return getattr(owner, name)
