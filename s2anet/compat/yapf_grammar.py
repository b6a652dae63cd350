"""Disables the grammar cache of yapf, which mmengine imports.

yapf renames a cache file to its final path before flushing it. Processes that start together after
an install, such as the ranks of a distributed run, can read it empty and fail with `EOFError`.
Rebuilding the grammars takes about 20 ms.
"""

from functools import partial
from inspect import isfunction, signature
from typing import Any

from s2anet.compat.imports import PatchingFinder


def _patch_load_grammar(driver: Any) -> None:
    # This runs in every program that imports yapf, so a changed signature must not raise.
    original = getattr(driver, "load_grammar", None)
    if isfunction(original) and {"force", "save"} <= signature(original).parameters.keys():
        driver.load_grammar = partial(original, force=True, save=False)


# Used by s2anet_mmcv.pth.
FINDER = PatchingFinder("yapf_third_party._ylib2to3.pgen2.driver", _patch_load_grammar)
