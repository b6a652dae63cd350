"""Class names: matching across spellings, selection, and DOTA's names and order."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from s2anet.errors import UserError
from s2anet.structures.records import GroundTruth, Scene
from s2anet.utils.console import format_count, format_name_list

NOT_SELECTED = "class not selected"  # a key of `Scene.dropped`
DOTA_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle"),
    *("large-vehicle", "ship", "tennis-court", "basketball-court", "storage-tank"),
    *("soccer-ball-field", "roundabout", "harbor", "swimming-pool", "helicopter"),
    "container-crane",  # since v1.5
    *("airport", "helipad"),  # since v2.0
)
# In DOTA's other classes, the first edge is the top one or an arbitrary one.
DOTA_CLASSES_WITH_FRONT = ("plane", "ship", "small-vehicle", "large-vehicle", "helicopter")


def count_class_names(scenes: Iterable[Scene]) -> Counter[str]:
    """Count the objects in `scenes` by class name."""
    return Counter(name for s in scenes if s.objects for name in s.objects.names.tolist())


def find_classes(counts: Counter[str]) -> tuple[str, ...]:
    """Return the ordered classes for the name `counts` of `count_class_names`.

    Names that differ only in case or character width are one class, in the most frequent spelling.
    """
    ascending = sorted(counts, key=lambda name: (counts[name], name))
    return order_classes({_fold_case(name): name for name in ascending}.values())


def order_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Sort `names`: DOTA's classes in DOTA's order, then others by name, then numbers by value."""
    unique = set(names)
    dota_names = [name for name in DOTA_CLASSES if name in unique]
    others = sorted(unique - set(dota_names), key=lambda name: (len(name) * name.isdigit(), name))
    return (*dota_names, *others)


def match_class_name(name: str, classes: Collection[str]) -> str | None:
    """Return the one of `classes` that equals `name` up to case and character width, or None."""
    if name in classes:
        return name
    return next((known for known in classes if _fold_case(known) == _fold_case(name)), None)


def select_class_names(
    names: Iterable[str], classes: Sequence[str], owner: str, option: str = "--classes"
) -> tuple[str, ...]:
    """Return `names` in the spelling of `classes`, without duplicates.

    Raises:
        UserError: for an unknown name. The message names the flag `option`, and the `owner` of the
            classes, such as "the data".
    """
    matches = {name: match_class_name(name, classes) for name in names}
    for name, match in matches.items():
        if match is None:
            choices = _format_choices(name, classes)
            raise UserError(f"{option}: {name!r} is not among {owner}'s {choices}")
    return tuple(dict.fromkeys(filter(None, matches.values())))


def map_scene_classes(scene: Scene, classes: Sequence[str], selected: bool) -> Scene:
    """Return `scene` with its class names in the spelling of `classes`.

    Objects of other classes are dropped if `selected` is true, and raise a `UserError` otherwise.
    """
    names = scene.class_names.union(*(tile.objects.names.tolist() for tile in scene.tiles))
    matches = {name: match_class_name(name, classes) for name in sorted(names)}
    if scene.objects is None or all(name == match for name, match in matches.items()):
        return scene
    if not selected and (unknown := [name for name, match in matches.items() if not match]):
        raise UserError(
            f"{scene.label_file} has the class {unknown[0]!r}, which is not among the model's "
            f"{_format_choices(unknown[0], classes)} (to use only some classes, list them with "
            "--classes; to add classes to a checkpoint, train with --finetune)"
        )

    def rename_objects(objects: GroundTruth) -> GroundTruth:
        names = np.array([matches[name] or "" for name in objects.names.tolist()], dtype=str)
        return replace(objects, names=names)[names != ""]

    objects = rename_objects(scene.objects)
    keep_mask = [bool(matches[name]) for name in scene.objects.names.tolist()]
    return replace(
        scene,
        objects=objects,
        tiles=[replace(tile, objects=rename_objects(tile.objects)) for tile in scene.tiles],
        locations=list(compress(scene.locations, keep_mask)),
        dropped=Counter(scene.dropped) + Counter({NOT_SELECTED: keep_mask.count(False)}),
    )


def to_dota_name(name: str) -> str:
    """Convert `name` to DOTA's spelling: lowercase, with hyphens between words."""
    return re.sub(r"[ _]+", "-", name.lower())


def may_have_front(name: str) -> bool:
    """Return False if `name` is a DOTA class whose corner order gives no heading."""
    return to_dota_name(name) in DOTA_CLASSES_WITH_FRONT or to_dota_name(name) not in DOTA_CLASSES


def to_dota_server_names(classes: Sequence[str]) -> Sequence[str]:
    """Return the DOTA evaluation server's names if `classes` are DOTA's in another spelling.

    The classes of other datasets are returned unchanged, even if the only class is "Ship".
    """
    names = list(map(to_dota_name, classes))
    is_dota = len(set(names) & set(DOTA_CLASSES)) == len(classes)
    return names if is_dota and any("-" in name for name in names) else classes


def _format_choices(name: str, classes: Sequence[str]) -> str:
    """List `classes` for an error message, and suggest the one closest to the unknown `name`."""
    folded = {_fold_case(known): known for known in classes}
    closest = difflib.get_close_matches(_fold_case(name), folded, n=1, cutoff=0.5)
    hint = f". Did you mean {folded[closest[0]]!r}?" if closest else ""
    return f"{format_count(len(classes), 'class')}: {format_name_list(classes, 30)}{hint}"


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
