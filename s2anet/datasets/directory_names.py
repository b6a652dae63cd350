"""Infers a directory's split and content (images or labels) from its name."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

ROOT_SPLIT = "."  # the name of the only split of a dataset that has no split directories
# In order of preference.
SPLIT_NAMES_BY_ROLE = {
    "train": (ROOT_SPLIT, "train", "training", "trainval"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "test-dev"),
}
ROLES = tuple(SPLIT_NAMES_BY_ROLE)
SYNONYMS = (("train", "training"), SPLIT_NAMES_BY_ROLE["val"], ("test", "testing"))
SPLIT_WORDS = "|".join(name for name in chain(*SPLIT_NAMES_BY_ROLE.values()) if name != ROOT_SPLIT)
SPLIT_PATTERN = re.compile(rf"({SPLIT_WORDS})(?:[_-]?(?:split|set|data|\d{{4}}))?", re.IGNORECASE)
AFFIX_PATTERN = re.compile(rf"^({SPLIT_WORDS})[-_ ]|[-_ ]({SPLIT_WORDS})$", re.IGNORECASE)
IMAGE_DIRECTORY_PATTERN = re.compile(r"(jpeg|png|all)?(images?|imgs?)", re.IGNORECASE)
LABEL_DIRECTORY_PATTERN = re.compile(r"(label|ann).*", re.IGNORECASE)


def normalize_split_name(name: str) -> str:
    """Lowercase a split's `name` and strip its suffix: "val2017" and "Val_split" become "val"."""
    return match[1].lower() if (match := SPLIT_PATTERN.fullmatch(name)) else name


def is_same_split(first: str, second: str) -> bool:
    """Return whether the split names `first` and `second` are equivalent, as val and Valid are."""
    names = {normalize_split_name(first), normalize_split_name(second)}
    return len(names) == 1 or any(names <= set(synonyms) for synonyms in SYNONYMS)


def is_split_directory(directory: Path) -> bool:
    """Return whether the name of `directory` is a split name."""
    return bool(SPLIT_PATTERN.fullmatch(directory.name))


def is_content_directory(directory: Path) -> bool:
    """Return whether `directory` is named like images/ or labels/."""
    name = directory.name
    return bool(IMAGE_DIRECTORY_PATTERN.fullmatch(name) or LABEL_DIRECTORY_PATTERN.fullmatch(name))


def parse_split_affix(directory: Path) -> str | None:
    """Return the split in a `directory` name such as train_images or labels-val, or None."""
    match = AFFIX_PATTERN.search(directory.name)
    return (match[1] or match[2]).lower() if match else None


def select_image_directories(directories: Sequence[Path]) -> list[Path]:
    """Return the `directories` named like images/, or else like DIOR's JPEGImages-trainval/."""
    is_image_name = IMAGE_DIRECTORY_PATTERN.fullmatch
    if matches := [path for path in directories if is_image_name(path.name)]:
        return matches
    affixed = [path for path in directories if is_image_name(AFFIX_PATTERN.sub("", path.name))]
    has_train = any(parse_split_affix(path) in SPLIT_NAMES_BY_ROLE["train"] for path in affixed)
    return affixed if has_train else []


def select_label_directories(directories: Sequence[Path]) -> list[Path]:
    """Return the `directories` named like labels/ or annotations/."""
    return [path for path in directories if LABEL_DIRECTORY_PATTERN.fullmatch(path.name)]
