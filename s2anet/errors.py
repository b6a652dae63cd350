"""The exception for invalid user input, and validators for options and config sections."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")
# By the type of a field's default: the accepted type, and its name in error messages.
NUMERIC_TYPES: dict[type, tuple[type, str]] = {
    int: (Integral, "an integer"),
    float: (Real, "a number"),
}


class UserError(ValueError):
    """An invalid file or option. The commands print its message without a traceback."""


class IgnoredSettingWarning(UserError, UserWarning):
    """A config field that nothing reads.

    The commands raise it. The Python API only warns, because the caller may read the field.
    """


def find_closest_name(
    name: object, candidates: Iterable[object], cutoff: float = 0.6
) -> str | None:
    """Return the candidate most similar to `name`, ignoring case.

    Returns None if no candidate's similarity, from 0 to 1, reaches `cutoff`.
    """
    by_lowercase = {str(candidate).lower(): str(candidate) for candidate in candidates}
    matches = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def format_suggestion(name: object, candidates: Iterable[object]) -> str:
    """Return " Did you mean X?" for the closest of `candidates` to `name`, or "" if none is."""
    return f" Did you mean {closest}?" if (closest := find_closest_name(name, candidates)) else ""


def check_key(
    section: str, key: str, valid_keys: Collection[str], other_paths: Iterable[str] = ()
) -> None:
    """Raise `UserError` unless `key` of the config's `section` is in `valid_keys`.

    `other_paths` are the dotted paths at which such a key is valid, for the message to suggest.
    """
    if key not in valid_keys:
        hint = (
            format_suggestion(key, valid_keys)
            or format_suggestion(f"{section}.{key}", other_paths)
            or f" It takes {', '.join(sorted(valid_keys))}."
        )
        raise UserError(f"{section}.{key} is not a setting.{hint}")


def check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise `UserError`, naming `option`, unless `value` is in `choices`."""
    if value not in choices:
        raise UserError(f"{option} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_integer(minimum: int, **arguments: object) -> None:
    """Raise `UserError` unless each of `arguments` is None or an integer of at least `minimum`."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= minimum):
            raise UserError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def check_exclusive(**arguments: object) -> None:
    """Raise `UserError` if none of the mutually exclusive `arguments` is None."""
    if None not in arguments.values():
        raise UserError(f"give either {' or '.join(arguments)}, not both")


def build_from_section(record_type: type[T], section: Mapping[str, Any] | None, path: str) -> T:
    """Build the dataclass `record_type` from the config `section` at the dotted `path`."""
    if not isinstance(section, Mapping | None):
        raise UserError(f"{path} must be a dict, got {section!r}")
    defaults = {field.name: field.default for field in dataclasses.fields(record_type)}  # type: ignore[arg-type]
    for key, value in (section or {}).items():
        check_key(path, key, defaults)
        expected_type, type_name = NUMERIC_TYPES.get(type(defaults[key]), (object, ""))
        if not isinstance(value, expected_type):
            raise UserError(f"{path}.{key} must be {type_name}, got {value!r}")
    return record_type(**(section or {}))
