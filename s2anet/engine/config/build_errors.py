"""Distinguishes an invalid config from a bug in s2anet when a component cannot be built."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from types import FrameType, NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from s2anet.errors import UserError

OPENMMLAB_PACKAGES = ("mmengine", "mmcv", "mmdet")
# By annotation: the accepted type, and its name in error messages.
ACCEPTED_TYPES: dict[Any, tuple[Any, str]] = {
    int: (Integral, "an integer"),
    float: (Real, "a number"),
    str: (str, "a string"),
    NoneType: (NoneType, "None"),
    **dict.fromkeys((Sequence, list, tuple), (list | tuple, "a list")),
    **dict.fromkeys((Mapping, dict), (Mapping, "a dict")),
}


@contextmanager
def convert_config_errors(section: str) -> Iterator[None]:
    """Convert an exception from building the config's `section` to `UserError`.

    OpenMMLab reports an invalid type or argument with built-in exceptions. An exception raised in
    s2anet's code keeps its traceback, unless an argument of the wrong type explains it.
    """
    try:
        yield
    except UserError:
        raise
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        s2anet_frames: list[FrameType] = []  # those below the innermost OpenMMLab frame
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in OPENMMLAB_PACKAGES:
                s2anet_frames.clear()
            elif package == "s2anet":
                s2anet_frames.append(frame)
        messages = [text for frame in s2anet_frames for text in _describe_type_errors(frame)]
        if s2anet_frames and not messages:
            raise
        reason = messages[0] if messages else error
        raise UserError(f"cannot build the config's {section}: {reason}") from error


def _describe_type_errors(frame: FrameType) -> Iterator[str]:
    """If `frame` runs a constructor, yield a message for each argument of the wrong type."""
    cls = type(frame.f_locals.get("self"))
    for constructor in (base.__init__ for base in cls.__mro__):  # type: ignore[misc]
        if getattr(constructor, "__code__", None) is not frame.f_code:
            continue
        for name, annotation in get_type_hints(constructor).items():
            hints = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
            accepted = [ACCEPTED_TYPES.get(get_origin(h) or h, (object, "")) for h in hints]
            value = frame.f_locals.get(name)
            if not any(isinstance(value, accepted_type) for accepted_type, _ in accepted):
                yield f"{cls.__name__}'s {name} must be {accepted[0][1]}, got {value!r}"
