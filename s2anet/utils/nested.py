"""Traversal of nested dictionaries, lists and tuples, such as configs."""

from collections.abc import Iterator
from typing import Any


def iter_nested(value: Any) -> Iterator[Any]:
    """Yield `value` and every value nested in it, depth first."""
    yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_nested(item)


def flatten_config(settings: Any, with_sections: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of `settings` with its dotted key, as `--cfg-options` spells it.

    With `with_sections`, also yield the dictionaries and lists that contain the leaves.
    """
    for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
        is_section = isinstance(value, dict | list | tuple)
        if with_sections or not is_section:
            yield str(key), value
        if is_section:
            yield from (
                (f"{key}.{path}", item) for path, item in flatten_config(value, with_sections)
            )
