"""Assigns the scenes of a dataset to training, validation and testing."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import shapely

from s2anet.datasets.annotations import classes as class_names
from s2anet.datasets.directory_names import ROLES, SPLIT_NAMES_BY_ROLE, normalize_split_name
from s2anet.datasets.discovery.areas import hold_out_strip
from s2anet.datasets.discovery.class_lists import ClassListFinder, order_names_by_id
from s2anet.datasets.discovery.duplicates import find_duplicate_scenes
from s2anet.datasets.discovery.label_files import is_prose
from s2anet.datasets.discovery.layouts import find_splits, find_unassigned_files
from s2anet.datasets.discovery.pairing import Split, read_split
from s2anet.datasets.discovery.pretiled import attach_scene_labels
from s2anet.datasets.discovery.sources import ReadingOptions
from s2anet.datasets.discovery.yolo_yaml import YAML_SUFFIXES
from s2anet.datasets.images.area_of_interest import AreaOfInterest
from s2anet.datasets.images.file_names import get_image_key
from s2anet.datasets.images.map_layers import LAYER_SUFFIXES
from s2anet.errors import UserError, build_from_section
from s2anet.structures.issues import (
    UNRECOGNIZED_LABELS,
    DatasetIssue,
    raise_fatal_issues,
    summarize_warnings,
)
from s2anet.structures.records import Scene
from s2anet.utils.console import format_count, format_name_list

OptionalStrings = str | Sequence[str] | None
TrainValScenes = tuple[list[Scene], list[Scene]]


@dataclass(frozen=True)
class SplitConfig:
    """The config's `splits`: for each role a split name, a list of names, or None to infer it.

    `holdout` is the fraction of the training scenes to validate on if there is no validation split.
    """

    train: OptionalStrings = None
    val: OptionalStrings = None
    test: OptionalStrings = None
    holdout: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise UserError(f"splits.holdout must be at least 0 and below 1, got {self.holdout}")


class DatasetIndex:
    """A dataset on disk, whose splits are read on first use.

    A split is a named subset on disk, such as "trainval". A role is one of `ROLES`.

    Args:
        data_root: The dataset's directory, or the YAML file of a YOLO dataset.
        splits: The fields of `SplitConfig`.
        label_folder: The label directory or file to read, where a split has several.
        scene_labels: Directories with the original DOTA labels of pre-tiled scenes.
        encoding: The encoding of the label files, or None to detect it.
        require_images: If False, label files without images are read too.
        label_format: One of `LABEL_FORMATS`, for files that match both.
        class_field: The attribute of a map layer that has the class names.
        aoi: The path of a map layer with the labeled area.
        workers: The number of processes that read files.

    Attributes:
        sources: The location of each split, by name.
        notes: Messages for the user, appended as splits are read.
        classes: The classes to map the labels' names to. Set it before requesting scenes.
        select_classes: Whether objects of other classes are dropped. Set it with `classes`.
    """

    def __init__(
        self,
        data_root: str | Path,
        splits: Mapping[str, Any] | None = None,
        label_folder: str | None = None,
        scene_labels: OptionalStrings = None,
        encoding: str | None = None,
        require_images: bool = True,
        label_format: str | None = None,
        class_field: str | None = None,
        aoi: str | Path | None = None,
        workers: int = 1,
    ) -> None:
        encoding, label_folder, class_field = (
            None if text is None else str(text) for text in (encoding, label_folder, class_field)
        )
        area = AreaOfInterest.from_file(aoi) if aoi else None
        self.options = ReadingOptions(
            label_folder, encoding, label_format, class_field, area, require_images, workers
        )
        self.encoding = encoding
        path = Path(str(data_root)).expanduser()
        yaml_file = path if path.suffix in YAML_SUFFIXES and path.is_file() else None
        self.root = path.parent if yaml_file else path
        self.sources = find_splits(self.root, encoding, yaml_file=yaml_file)
        yaml_file = yaml_file or next(iter(self.sources.values())).yaml_file
        self.split_config = build_from_section(SplitConfig, splits, "splits")
        self.scene_labels = [Path(name).expanduser() for name in _to_list(scene_labels)]
        self.notes: list[str] = []
        self.classes: Sequence[str] | None = None
        self.select_classes = False
        self._class_lists = ClassListFinder(self.root, yaml_file, encoding)
        self._splits: dict[str, Split] = {}
        self._scenes: dict[str, list[Scene]] = {}

    def __deepcopy__(self, memo: object) -> "DatasetIndex":
        """Return self: mmengine deep-copies configs, but the datasets must share one index."""
        return self

    def get_split(self, name: str) -> Split:
        """Return the split `name` as it was read, even if it has fatal issues."""
        if name not in self._splits:
            split = read_split(self.sources[name], self._class_lists, self.options)
            self._splits[name] = split
            split.issues += self._check_unassigned_files()
            self.notes += [*split.notes, *summarize_warnings(split.issues)]
            paths = [split.label_path for split in self._splits.values() if split.label_path]
            if len({path.name for path in paths if path.name.startswith("labelTxt-v")}) > 1:
                names = format_name_list(paths)
                raise UserError(f"{names} are of different versions; set label_folder")
        return self._splits[name]

    def get_all_splits(self) -> dict[str, Split]:
        """Return the splits by name, except those without images, such as a missing test split."""
        names = [name for name in self.sources if self._list_images([name])] or list(self.sources)
        splits = {name: self.get_split(name) for name in names}
        empty = [name for name in self.sources if name not in splits]
        if empty and (note := f"No images in {self.format_paths(empty)}.") not in self.notes:
            splits[names[0]].notes.append(note)
            self.notes.append(note)
        return splits

    def get_all_issues(self) -> list[DatasetIssue]:
        """Return the issues of all splits. Unrecognized labels are fatal, except in test splits."""
        splits = self.get_all_splits()
        has_labels = any(split.label_path for split in splits.values())
        test_names = self.get_split_names("test") if has_labels else []
        return [
            replace(issue, fatal=True)
            if issue.kind == UNRECOGNIZED_LABELS and name not in test_names
            else issue
            for name, split in splits.items()
            for issue in split.issues
        ]

    def get_scenes(self, role: str) -> list[Scene]:
        """Return the scenes of `role`, after any hold-out for validation."""
        if role == "train":
            return self._train_val_scenes[0]
        return self._val_scenes if role == "val" else self._test_scenes

    def get_issues(self, role: str) -> list[DatasetIssue]:
        """Return the issues of the splits of `role`."""
        names = self._test_split_names if role == "test" else self.get_split_names(role)
        return [issue for name in names for issue in self.get_split(name).issues]

    def discover_classes(self) -> tuple[str, ...]:
        """Return the classes in the labels of all splits that have a role."""
        test_names = [name for name in self.get_split_names("test") if self._list_images([name])]
        names = [*self.get_split_names("train"), *self.get_split_names("val"), *test_names]
        splits = [self.get_split(name) for name in dict.fromkeys(names or self.sources)]
        raise_fatal_issues(issue for split in splits for issue in split.issues)
        scenes = (scene for split in splits for scene in split.files)
        return class_names.find_classes(class_names.count_class_names(scenes))

    def get_declared_classes(self) -> tuple[str, ...]:
        """Return `classes` and unused declared classes, in the id order of the splits read."""
        classes = self.classes or ()
        declared = [name for split in self._splits.values() for name in split.declared_classes]
        if class_list := self._class_lists.get_first_used():
            declared = order_names_by_id(class_list.names)
        elif not declared and all(map(str.isdecimal, classes)):
            declared = order_names_by_id({name: name for name in classes})
        names = [class_names.match_class_name(" ".join(n.split()), classes) or n for n in declared]
        return tuple(dict.fromkeys([*names, *classes]))

    def check_untrained_classes(self) -> list[DatasetIssue]:
        """Return a warning about `classes` without trainable objects, often caused by a typo."""
        labels = (scene.objects for scene in self._train_val_scenes[0] if scene.objects)
        # Difficulty 2 may mean only that a tile truncates the object.
        trained = {name for gt in labels for name in gt.names[gt.difficulty != 1].tolist()}
        if not (names := [repr(name) for name in self.classes or () if name not in trained]):
            return []
        detail = f"no training object, or only difficult ones, for {format_name_list(names, 30)}"
        return [DatasetIssue("class not trained", detail, None)]

    def list_training_images(self) -> list[Path]:
        """List the images of the training splits, or else all images. No labels are read."""
        return self._list_images(self.get_split_names("train") or self.sources)

    def get_split_names(self, role: str) -> list[str]:
        """Return the names of the splits of `role`, as configured or as inferred from the names."""
        if (configured := getattr(self.split_config, role)) is None:
            available = {normalize_split_name(name): name for name in reversed(self.sources)}
            if role == "train" and len(self.sources) == 1 and not self.get_split_names("val"):
                return [] if self.get_split_names("test") else list(self.sources)
            return [available[name] for name in SPLIT_NAMES_BY_ROLE[role] if name in available][:1]
        for name in _to_list(configured):
            if name not in self.sources:
                raise UserError(
                    f"splits.{role}: there is no split {name!r} in {self.root}; "
                    f"the splits are {format_name_list(map(repr, self.sources))}"
                )
        return _to_list(configured)

    def get_split_scenes(self, names: Iterable[str]) -> list[Scene]:
        """Return the scenes of the splits `names`, mapped to `classes`. Fatal issues are raised."""
        for name in names:
            if name not in self._scenes:
                raise_fatal_issues(self.get_split(name).issues)
                self._scenes[name] = self._apply_classes(self.get_split(name).scenes)
        return [scene for name in names for scene in self._scenes[name]]

    def prepare_for_evaluation(self, scenes: list[Scene]) -> list[Scene]:
        """Return `scenes`, with scene-level labels on those that are pre-tiled."""
        if not self.scene_labels and any(scene.tiles and scene.objects for scene in scenes):
            self.notes.append(
                "The data is already tiled, so its scenes are scored against labels rebuilt from "
                "the tiles'. For the official score, set scene_labels to the original labelTxt."
            )
        return self._apply_classes(attach_scene_labels(scenes, self.scene_labels, self.encoding))

    def format_paths(self, names: Iterable[str]) -> str:
        """Format the paths of the splits `names` for a message."""
        return format_name_list(self.sources[name].path for name in names)

    @cached_property
    def _train_val_scenes(self) -> TrainValScenes:
        train_names, val_names = self.get_split_names("train"), self.get_split_names("val")
        if not train_names:
            raise UserError(
                f"{self.root} has no train/ directory, only {format_name_list(self.sources)}; "
                "name the split to train on in splits.train"
            )
        train = filter_labeled(self.get_split_scenes(train_names))
        val = filter_labeled(self.get_split_scenes(val_names))
        train_paths = self.format_paths(train_names)
        if not train:
            issues = [i for i in self.get_issues("train") if i.kind == UNRECOGNIZED_LABELS]
            raise UserError(
                f"found no label files (.txt, .xml or .json) for the images in {train_paths}"
                + "".join(f". {issue}" for issue in issues)
            )
        self._require_objects(train, train_names)
        if val and not self.select_classes:
            self._require_objects(val, val_names)
        self.notes.append(f"Training on {train_paths}.")
        used = {name for role in ROLES for name in self.get_split_names(role)}
        if unused := [name for name in self.sources if name not in used]:
            self.notes.append(f"Not using {self.format_paths(unused)}; see splits.train.")
        is_configured = self.split_config.val is not None
        return (train, val) if is_configured else self._separate_validation(train, val)

    def _separate_validation(self, train: list[Scene], val: list[Scene]) -> TrainValScenes:
        """Remove training scenes from `val`, and hold out part of `train` if no object remains."""
        if leaked := find_duplicate_scenes(train, val):
            count = format_count(len(leaked), "scene")
            self.notes.append(f"Not validating on {count} also trained on.")
            val = [scene for scene in val if scene not in leaked]
        if any(scene.objects for scene in val):
            return train, val
        val = _select_holdout_scenes(train, self.split_config.holdout)
        if not val and self.split_config.holdout and (pair := self._split_largest_scene(train)):
            return pair
        self.notes.append(
            f"No labeled validation split, so holding out {len(val)} of "
            f"{format_count(len(train), 'scene')}: "
            f"{format_name_list(scene.name for scene in val)}. "
            "Set splits.holdout=0 to train on all."
            if val
            else "No labeled validation split and no scene held out: training without validation."
        )
        held_out = set(val)
        return [scene for scene in train if scene not in held_out], val

    def _split_largest_scene(self, scenes: list[Scene]) -> TrainValScenes | None:
        """Hold out a strip of the scene with the most objects. GIS data often has one scene."""
        largest = max(scenes, key=lambda scene: len(scene.objects or ()))
        has_map_labels = largest.label_file and largest.label_file.suffix.lower() in LAYER_SUFFIXES
        if not (has_map_labels or largest.area):
            return None
        if not (pair := hold_out_strip(largest, self.split_config.holdout)):
            return None
        train, val = pair
        left, top, right, bottom = map(round, shapely.bounds(val.area))
        self.notes.append(
            f"No labeled validation split, so holding out the part of {largest.name} from pixel "
            f"({left}, {top}) to ({right}, {bottom}). Set splits.holdout=0 to train on all."
        )
        return [train if scene is largest else scene for scene in scenes], [val]

    @cached_property
    def _val_scenes(self) -> list[Scene]:
        scenes = self.prepare_for_evaluation(self._train_val_scenes[1])
        self.notes.extend(summarize_warnings(self.check_untrained_classes()))  # their AP will be 0
        return scenes

    @cached_property
    def _test_split_names(self) -> list[str]:
        return self.get_split_names("test") or self.get_split_names("val") or list(self.sources)

    @cached_property
    def _test_scenes(self) -> list[Scene]:
        self.notes.append(f"Testing on all of {self.format_paths(self._test_split_names)}.")
        scenes = self.get_split_scenes(self._test_split_names)
        # mmrotate writes empty label files for the tiles of an unlabeled split.
        if filter_labeled(scenes) and not self.select_classes and not scenes[0].tiles:
            self._require_objects(scenes, self._test_split_names)
        return self.prepare_for_evaluation(scenes)

    def _check_unassigned_files(self) -> list[DatasetIssue]:
        """Return warnings about the files in no split.

        This runs after each split is read, and reports once: after the last split that a COCO file
        defines, or after the first split if there is none.
        """
        coco_splits = {name for name, source in self.sources.items() if source.labeled_only}
        if len(self._splits) != (len(coco_splits) or 1) or not coco_splits <= self._splits.keys():
            return []
        if not self.options.require_images:
            return []
        keys = {get_image_key(s.name) for name in coco_splits for s in self._splits[name].files}
        return [
            DatasetIssue("in no split", "it lies outside all splits and lists", path)
            for path in find_unassigned_files(self.root, self.sources.values(), keys)
            if not is_prose(path, self.encoding)
        ]

    def _require_objects(self, scenes: Sequence[Scene], names: Iterable[str]) -> None:
        if not any(scene.objects for scene in scenes):
            message = f"the label files in {self.format_paths(names)} contain no objects"
            if self.select_classes:
                message += f" of the classes {format_name_list(self.classes or ())}"
            raise UserError(message)

    def _apply_classes(self, scenes: list[Scene]) -> list[Scene]:
        if (classes := self.classes) is None:
            return scenes
        return [class_names.map_scene_classes(s, classes, self.select_classes) for s in scenes]

    def _list_images(self, names: Iterable[str]) -> list[Path]:
        images = (path for name in names for path in self.sources[name].list_images())
        return list(dict.fromkeys(images))


def filter_labeled(scenes: Iterable[Scene]) -> list[Scene]:
    """Return the `scenes` that have labels, including labels without objects."""
    return [scene for scene in scenes if scene.objects is not None]


def _to_list(names: OptionalStrings) -> list[str]:
    return [str(name) for name in (names if isinstance(names, list | tuple) else [names]) if name]


def _select_holdout_scenes(scenes: Sequence[Scene], fraction: float) -> list[Scene]:
    """Select `fraction` of `scenes` by name hash. Skip empty scenes and the last one of a class."""
    target_count = max(1, round(fraction * len(scenes))) if fraction else 0
    scene_counts = Counter(name for scene in scenes for name in scene.class_names)
    holdout: list[Scene] = []
    for scene in sorted(scenes, key=lambda scene: hashlib.sha256(os.fsencode(scene.name)).digest()):
        if len(holdout) == target_count:
            break
        if scene.objects and all(scene_counts[name] > 1 for name in scene.class_names):
            holdout.append(scene)
            scene_counts.subtract(scene.class_names)
    return sorted(holdout, key=lambda scene: scene.name)
