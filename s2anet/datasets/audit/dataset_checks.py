"""Reads a dataset as training would, and collects its issues and statistics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from s2anet.datasets.annotations import classes as class_names
from s2anet.datasets.audit.anchor_checks import check_anchor_coverage
from s2anet.datasets.audit.class_checks import check_class_names
from s2anet.datasets.audit.scene_checks import check_scene
from s2anet.datasets.audit.statistics import SizeStatistics, compute_histograms, measure_sizes
from s2anet.datasets.directory_names import normalize_split_name
from s2anet.datasets.discovery.counts import ObjectCounts
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.discovery.duplicates import find_duplicate_scenes
from s2anet.datasets.discovery.layouts import is_coco_candidate
from s2anet.datasets.discovery.pretiled import TILE_NAME_PATTERN
from s2anet.datasets.discovery.yolo_yaml import YAML_SUFFIXES
from s2anet.datasets.images.bit_depth import check_bit_depth, resolve_dataset_scaling
from s2anet.datasets.images.io import IMAGE_SUFFIXES
from s2anet.datasets.images.map_layers import LAYER_SUFFIXES
from s2anet.datasets.overwrite_checks import iter_scene_files
from s2anet.errors import UserError
from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.issues import DatasetIssue
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.records import GroundTruth, Scene
from s2anet.utils.console import format_count, track_progress
from s2anet.utils.filesystem import find_files
from s2anet.utils.parallel import map_in_workers

DATASET_SUFFIXES = (*IMAGE_SUFFIXES, *LAYER_SUFFIXES, *YAML_SUFFIXES, ".txt", ".xml", ".names")


@dataclass
class DatasetAudit:
    """The result of `audit_dataset`."""

    root: Path
    format: str = "none"  # the most frequent label format
    splits: dict[str, list[Scene]] = field(default_factory=dict)  # without the dropped objects
    counts: dict[str, ObjectCounts] = field(default_factory=dict)  # by split
    classes: dict[str, int] = field(default_factory=dict)  # the object count of each
    histograms: dict[str, dict[str, int]] = field(default_factory=dict)
    image_sizes: dict[Path, tuple[int, int]] = field(default_factory=dict)
    sizes: SizeStatistics | None = None
    scaling: PixelScaling | None = None
    issues: list[DatasetIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def scenes(self) -> list[Scene]:
        """One scene per image, even if several splits, such as train and trainval, list it."""
        scenes = (scene for split in self.splits.values() for scene in split)
        return list({scene.image: scene for scene in scenes}.values())

    @property
    def errors(self) -> list[DatasetIssue]:
        """The fatal issues."""
        return [issue for issue in self.issues if issue.fatal]

    def iter_files(self) -> Iterator[Path | None]:
        """Yield all files of the dataset, including those that the audit did not read."""
        yield from iter_scene_files(self.scenes)
        yield from (issue.file for issue in self.issues)
        directory = self.root.parent if self.root.is_file() else self.root
        yield from find_files([directory], DATASET_SUFFIXES)
        yield from filter(is_coco_candidate, find_files([directory], (".json",)))

    def to_json(self) -> dict[str, Any]:
        """Return the document that `check --json` writes."""
        return {
            "format": self.format,
            **_count_contents(self.scenes),
            "classes": self.classes,
            "problems": [_serialize_issue(issue) for issue in self.issues],
            "splits": {name: _count_contents(split) for name, split in self.splits.items()},
            "histograms": self.histograms,
            "sizes": asdict(self.sizes) if self.sizes else None,
        }


def audit_dataset(root: Path, **options: Any) -> DatasetAudit:
    """Check the dataset at `root`, passing `options` to `DatasetIndex`.

    A `UserError` is recorded as a fatal issue instead of being raised.
    """
    audit = DatasetAudit(root)
    try:
        index = DatasetIndex(root, **options)
        _check_splits(audit, index)
        if not audit.errors:
            _check_trainability(audit, index)
    except UserError as error:
        audit.issues.append(DatasetIssue("cannot train", str(error), None, fatal=True))
    audit.issues = sorted(dict.fromkeys(audit.issues), key=lambda issue: not issue.fatal)
    return audit


def _check_splits(audit: DatasetAudit, index: DatasetIndex) -> None:
    splits = index.get_all_splits()
    formats = sum((split.formats for split in splits.values()), Counter[str]())
    audit.format = max(formats, key=formats.__getitem__, default="none")
    files = (scene for split in splits.values() for scene in split.files)
    name_counts = class_names.count_class_names(files)
    classes = index.classes = class_names.find_classes(name_counts)
    for name in sorted(name_counts.keys() - set(classes)):
        count = format_count(name_counts[name], "object")
        detail = f"{name!r} ({count}) is read as {class_names.match_class_name(name, classes)!r}"
        audit.issues.append(DatasetIssue("class spelling", detail, None))

    audit.issues += index.get_all_issues()
    for name, split in splits.items():
        audit.notes += split.notes
        audit.counts[name] = counts = ObjectCounts(split.files, split.issues)
        scenes = [class_names.map_scene_classes(s, classes, selected=False) for s in split.files]
        results = map_in_workers(check_scene, scenes, index.options.workers)
        audit.splits[name] = []
        for result in track_progress(results, len(scenes), f"Reading {index.format_paths([name])}"):
            counts.dropped.update(result.dropped)
            counts.events.update(result.events)
            audit.splits[name].append(result.scene)
            audit.issues += result.issues
            if result.size:
                audit.image_sizes[result.scene.files[0]] = result.size
    object_counts = class_names.count_class_names(audit.scenes)
    audit.classes = {name: object_counts[name] for name in classes}
    audit.issues += check_class_names(Counter(audit.classes))
    if objects := [scene.objects for scene in audit.scenes if scene.objects]:
        _add_statistics(audit, objects)


def _add_statistics(audit: DatasetAudit, objects_by_scene: Sequence[GroundTruth]) -> None:
    polygons = np.concatenate([objects.polygons for objects in objects_by_scene])
    names = np.concatenate([objects.names for objects in objects_by_scene])
    boxes = polygons_to_boxes(polygons)
    audit.histograms = compute_histograms(boxes)
    audit.issues += check_anchor_coverage(boxes, names)
    audit.sizes = measure_sizes(np.array(list(audit.image_sizes.values())), polygons, names)
    if all(TILE_NAME_PATTERN.fullmatch(scene.name) for scene in audit.scenes):
        audit.sizes = replace(audit.sizes, tiling={}, reason="the images are tiles already")


def _check_trainability(audit: DatasetAudit, index: DatasetIndex) -> None:
    """Run the checks that compare splits or that depend on their roles."""
    for first, second in combinations(audit.splits, 2):
        names = {normalize_split_name(first), normalize_split_name(second)}
        if "trainval" not in names or not names & {"train", "val"}:
            pair = index.get_split_scenes([first]), index.get_split_scenes([second])
            for scene, other in find_duplicate_scenes(*pair).items():
                detail = f"it is in both {first} and {second}: see {other.files[0]}"
                audit.issues.append(DatasetIssue("shared between splits", detail, scene.files[0]))
    audit.scaling = resolve_dataset_scaling(index.list_training_images(), PixelScaling())
    check_bit_depth((file for scene in audit.scenes for file in scene.files), audit.scaling)
    if audit.scaling:
        audit.notes.append(f"Pixels: {audit.scaling}, estimated from the training images.")
    note_count = len(index.notes)
    audit.issues += index.check_untrained_classes()
    audit.notes += index.notes[note_count:]
    scenes = (scene for name in index.get_split_names("train") for scene in audit.splits[name])
    if not any(scene.objects and not scene.objects.difficulty.all() for scene in scenes):
        raise UserError("every training object is difficult, has no area or lies outside its image")


def _count_contents(scenes: Sequence[Scene]) -> dict[str, int]:
    return {"images": len(scenes), "objects": sum(len(scene.objects or ()) for scene in scenes)}


def _serialize_issue(issue: DatasetIssue) -> dict[str, Any]:
    location = issue.location
    return {
        "severity": "error" if issue.fatal else "warning",
        "kind": issue.kind,
        "file": str(issue.file) if issue.file else None,
        "line": location.number if location and location.unit == "line" else None,
        "message": str(issue),
    }
