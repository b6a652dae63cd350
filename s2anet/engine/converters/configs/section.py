"""A reader of third-party configs that records which keys were read and which are unsupported."""

from collections.abc import Mapping
from typing import Any

from s2anet.errors import UserError
from s2anet.structures.model_card import Settings


class Section:
    """One dict of a third-party config. A value of None counts as unset.

    Args:
        values: the dict.
        path: its dotted path, for error messages.
        parent: the enclosing section. All sections of a config share their notes and rejections.
    """

    def __init__(self, values: Any, path: str = "", parent: "Section | None" = None) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{path} must be a dict, got {values!r:.80}")
        self.values, self.path, self._read_keys = values, path, set[str]()
        self.notes: list[str] = parent.notes if parent else []
        self._rejections: list[str] = parent._rejections if parent else []
        self._all_sections: list[Section] = parent._all_sections if parent else []
        self._all_sections.append(self)

    def __bool__(self) -> bool:
        return bool(self.values)

    def read_value(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default` if it is unset."""
        self._read_keys.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def require_value(self, key: str) -> Any:
        """Return the value of `key`, and raise `UserError` if it is unset."""
        if self.values.get(key) is None:
            raise UserError(f"it has no {self._get_path(key)}")
        return self.read_value(key)

    def read_items(self, *keys: str) -> Settings:
        """Return the items for those of `keys` that are present, including None values."""
        self.ignore_keys(*keys)
        return {key: self.values[key] for key in keys if key in self.values}

    def read_all(self) -> Settings:
        """Return all items."""
        return self.read_items(*self.values)

    def read_section(self, key: str) -> "Section":
        """Return the section at `key`, which is empty if `key` is unset."""
        return Section(self.read_value(key, {}), self._get_path(key), self)

    def read_sections(self, key: str) -> list["Section"]:
        """Return the sections at `key`, which holds a list of dicts or one dict."""
        if isinstance(items := self.read_value(key, ()), list | tuple):
            path = self._get_path(key)
            return [Section(item, f"{path}.{index}", self) for index, item in enumerate(items)]
        return [self.read_section(key)]

    def read_type(self, *supported_types: str) -> str:
        """Return `type` without its scope. Reject it if `supported_types` are given and omit it."""
        type_name = str(self.read_value("type", "")).rpartition(".")[2]
        if self and supported_types and type_name not in supported_types:
            self.reject_key("type", f"s2anet translates {', '.join(supported_types)}")
            self.read_all()  # so that its other keys are not reported
        return type_name

    def ignore_keys(self, *keys: str) -> None:
        """Mark `keys` as read."""
        self._read_keys.update(keys)

    def expect_values(self, **expected_values: Any) -> None:
        """Reject each key of `expected_values` that is set to a different value."""
        for key, expected in expected_values.items():
            actual = self.read_value(key, expected)
            if (list(actual) if isinstance(actual, tuple) else actual) != expected:
                self.reject_key(key, f"s2anet supports only {expected!r}")

    def reject_key(self, key: str, reason: str = "") -> None:
        """Record that the value of `key` is unsupported, with an optional `reason`."""
        self.ignore_keys(key)
        setting = f"{self._get_path(key)}={self.values.get(key)!r:.60}"
        self._rejections.append(f"{setting} ({reason})" if reason else setting)

    def get_unread_keys(self) -> list[str]:
        """Return the keys of this section that have not been read."""
        return [key for key in self.values if key not in self._read_keys]

    def reject_unread_keys(self) -> None:
        """Reject every key in the config's sections that is set and has not been read."""
        for section in self._all_sections:
            for key in section.get_unread_keys():
                if section.values[key] is not None:
                    section.reject_key(key)

    def raise_if_rejected(self) -> None:
        """Raise a `UserError` that lists the config's rejected keys, if there are any."""
        if self._rejections:
            header = "these settings have no equivalent in s2anet:"
            raise UserError("\n  ".join([header, *dict.fromkeys(self._rejections)]))

    def _get_path(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key
