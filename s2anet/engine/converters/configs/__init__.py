"""Translates a config of mmrotate, or of the S2A-Net authors' code, to s2anet's fields.

Every key is either translated, known to have no effect, or rejected by name.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from s2anet.engine.converters.configs.data import translate_data
from s2anet.engine.converters.configs.model import translate_model
from s2anet.engine.converters.configs.runtime import translate_runtime
from s2anet.engine.converters.configs.section import Section
from s2anet.structures.model_card import Settings


class Translation(NamedTuple):
    """The result of `translate_config`."""

    fields: Settings  # to merge into s2anet's base configs for the data and the runtime
    split_paths: dict[str, str]  # the label path of each role
    unread_fields: list[str]  # top-level names that the original code does not read either
    notes: list[str]


def translate_config(config: Mapping[str, Any], lineage: str) -> Translation:
    """Translate `config`, written for `lineage`, and raise `UserError` for unsupported keys."""
    root = Section(config)
    model = translate_model(root, lineage)
    data, split_paths = translate_data(root, lineage, model)
    fields = {"model": model, **data, **translate_runtime(root, lineage)}
    unread_fields = root.get_unread_keys()
    root.ignore_keys(*unread_fields)
    root.reject_unread_keys()
    root.raise_if_rejected()
    return Translation(fields, split_paths, unread_fields, root.notes)
