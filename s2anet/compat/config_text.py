"""Caches the yapf calls behind `Config.pretty_text` for the duration of a run.

mmengine formats the config again for the log and for each checkpoint, which takes longer than
writing a small checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from mmengine.config import config
from yapf.yapflib.yapf_api import FormatCode


@contextmanager
def cache_config_formatting() -> Iterator[None]:
    """Replace mmengine's `FormatCode` with a cached version, and restore it on exit.

    It can be nested, and used as a decorator. Separate uses share one cache.
    """
    previous, config.FormatCode = config.FormatCode, _format_code
    try:
        yield
    finally:
        config.FormatCode = previous


def _format_code(text: str, style_config: dict[str, Any], **options: Any) -> tuple[str, bool]:
    return _format_cached(text, tuple(style_config.items()), **options)


@lru_cache(maxsize=4)
def _format_cached(text: str, style: tuple[Any, ...], **options: Any) -> tuple[str, bool]:
    return FormatCode(text, style_config=dict(style), **options)
