"""Converts values to the types that `torch.load` accepts under `weights_only=True`."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_plain_data(value: Any, stringify_objects: bool = False) -> Any:
    """Convert the containers and NumPy values in `value` to built-in types, recursively.

    Any other object, such as a tensor or a class, is kept, unless `stringify_objects` replaces it
    with its `str`.
    """
    if isinstance(value, Counter):  # a scheduler's milestones
        return value
    if isinstance(value, Mapping):
        items = {key: to_plain_data(item, stringify_objects) for key, item in value.items()}
        if not hasattr(value, "_metadata"):
            return items
        state_dict = OrderedDict(items)
        vars(state_dict)["_metadata"] = value._metadata  # the modules' versions
        return state_dict
    if isinstance(value, list | tuple):
        elements = [to_plain_data(item, stringify_objects) for item in value]
        return elements if isinstance(value, list) else tuple(elements)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if stringify_objects and not isinstance(value, str | int | float | None):
        return str(value)
    return value
