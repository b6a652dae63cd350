"""A stub for `mmcv._ext`, the compiled extension that mmcv-lite omits.

Nearly every mmdet module imports it. The finder is last on `sys.meta_path`, so a compiled
extension takes precedence, and `mmcv_ops` is then unused.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from s2anet.compat import config_bases


class MmcvExtensionStub(MetaPathFinder, Loader):
    """The finder and loader of the stub module. Used by s2anet_mmcv.pth."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == "mmcv._ext" else None

    def exec_module(self, module: ModuleType) -> None:
        from s2anet.compat import checkpoint_loaders, mmcv_ops, offset_rates

        # An mmdet config does not import s2anet.registry, so these patches are applied here too.
        checkpoint_loaders.patch_checkpoint_loaders()
        checkpoint_loaders.register_torchvision_fallback()
        offset_rates.patch_optim_wrapper_constructor()

        vars(module).update(nms=mmcv_ops.nms, __getattr__=_build_missing_op)
        mmcv_ops.patch_mmcv_ops()


def _build_missing_op(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_not_implemented(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"the mmcv op '{name}' is compiled code, which mmcv-lite lacks and s2anet does not "
            "supply. To use it, replace mmcv-lite with a full build of mmcv 2.1."
        )

    return raise_not_implemented


def install_import_hooks() -> None:
    """Install the config and `mmcv._ext` hooks without the start-up hook, which may be disabled."""
    config_bases.install_import_hook()
    if not any(isinstance(finder, MmcvExtensionStub) for finder in sys.meta_path):
        sys.meta_path.append(MmcvExtensionStub())
