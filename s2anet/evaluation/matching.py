"""Matching of detections to ground truth, computed once for all metrics and analyses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from s2anet.structures.polygon_iou import find_overlapping_pairs, select_best_pairs
from s2anet.structures.polygons import bounds_to_polygons
from s2anet.structures.records import Detections, GroundTruth

MATCH_IOU = 0.5
BACKGROUND_IOU = 0.1  # up to this IoU, a false positive is a background error


class Outcome(IntEnum):
    """The result of matching a detection. Lowercased, the error kinds are JSON keys."""

    TRUE_POSITIVE = 0
    IGNORED = 1  # matches a difficult object
    LOOSE = 2  # overlaps an object of its class, below the IoU threshold
    WRONG_CLASS = 3  # matches an object of another class
    DUPLICATE = 4  # matches an object that is assigned to a higher score
    BACKGROUND = 5


FALSE_POSITIVE_KINDS = (Outcome.LOOSE, Outcome.WRONG_CLASS, Outcome.DUPLICATE, Outcome.BACKGROUND)


@dataclass(frozen=True, eq=False)
class PolygonTable:
    """The ground truth objects, or the detections, of all scenes."""

    polygons: np.ndarray  # (n, 4, 2)
    scene_indices: np.ndarray  # into Matches.scenes
    labels: np.ndarray  # into Matches.classes

    def __len__(self) -> int:
        return len(self.polygons)

    def __getitem__(self, index: np.ndarray) -> "PolygonTable":
        return PolygonTable(self.polygons[index], self.scene_indices[index], self.labels[index])


@dataclass(frozen=True, eq=False)
class Matches:
    """The ground truth and detections of a dataset, with each detection's best overlaps."""

    scenes: Sequence[str]
    classes: Sequence[str]
    task: int
    count_difficult: bool
    objects: PolygonTable
    is_counted: np.ndarray  # per object: whether it counts toward recall
    has_front: np.ndarray  # per object: whether its label defines a heading
    detections: PolygonTable  # sorted by descending score
    scores: np.ndarray
    # Per detection: the highest IoU with an object of its class, and that object's index or -1.
    iou: np.ndarray
    gt_indices: np.ndarray
    # The same for the objects of all other classes.
    other_class_iou: np.ndarray
    other_class_gt_indices: np.ndarray

    def count_per_class(self, gt_mask: np.ndarray) -> np.ndarray:
        """Count the objects in `gt_mask` for each class."""
        return np.bincount(self.objects.labels[gt_mask], minlength=len(self.classes))

    @cached_property
    def gt_counts(self) -> np.ndarray:
        """The number of counted objects in each class."""
        return self.count_per_class(self.is_counted)

    def compute_outcomes(self, iou_threshold: float) -> np.ndarray:
        """Return each detection's `Outcome` at `iou_threshold`.

        An object's top-scoring match is a true positive. Later ones are duplicates, with no
        fallback to their second-best object. Matches of a difficult object are ignored.
        """
        outcomes = np.full(len(self.scores), Outcome.BACKGROUND, dtype=np.int8)
        outcomes[self.iou > BACKGROUND_IOU] = Outcome.LOOSE
        outcomes[self.other_class_iou > iou_threshold] = Outcome.WRONG_CLASS
        matched = np.flatnonzero(self.iou > iou_threshold)
        outcomes[matched] = Outcome.DUPLICATE
        outcomes[_select_first_per_key(matched, self.gt_indices)] = Outcome.TRUE_POSITIVE
        outcomes[matched[~self.is_counted[self.gt_indices[matched]]]] = Outcome.IGNORED
        return outcomes

    @cached_property
    def outcomes(self) -> np.ndarray:
        """Each detection's `Outcome` at `MATCH_IOU`."""
        return self.compute_outcomes(MATCH_IOU)

    @cached_property
    def targets(self) -> np.ndarray:
        """The index of the object that each of `outcomes` refers to, or -1."""
        is_wrong_class = self.outcomes == Outcome.WRONG_CLASS
        targets = np.where(is_wrong_class, self.other_class_gt_indices, self.gt_indices)
        return np.where(self.outcomes == Outcome.BACKGROUND, -1, targets)

    def find_missed(self, detection_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the counted objects that no detection in `detection_mask` targets."""
        missed = self.is_counted.copy()
        missed[self.targets[detection_mask]] = False
        return missed

    def find_best_detections(self, gt_mask: np.ndarray, detection_mask: np.ndarray) -> np.ndarray:
        """Return the indices of the top detection in `detection_mask` per object in `gt_mask`."""
        candidates = np.flatnonzero(detection_mask & (self.targets >= 0))
        return _select_first_per_key(candidates[gt_mask[self.targets[candidates]]], self.targets)

    def describe_pair(self, detection_index: int, gt_index: int) -> dict[str, Any]:
        """Return the JSON fields `scene`, `object` and `detection`. Either index may be -1."""

        def describe_row(table: PolygonTable, index: int) -> dict[str, Any]:
            polygon = table.polygons[index].round(2).ravel().tolist()
            return {"class": self.classes[table.labels[index]], "polygon": polygon}

        fields: dict[str, Any] = {}
        if gt_index >= 0:
            fields["scene"] = self.scenes[self.objects.scene_indices[gt_index]]
            fields["object"] = describe_row(self.objects, gt_index)
        if detection_index >= 0:
            fields["scene"] = self.scenes[self.detections.scene_indices[detection_index]]
            fields["detection"] = describe_row(self.detections, detection_index)
            fields["detection"]["score"] = round(float(self.scores[detection_index]), 4)
        return fields


def _select_first_per_key(indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return indices[np.unique(keys[indices], return_index=True)[1]]


def group_indices(keys: np.ndarray, key_count: int) -> list[np.ndarray]:
    """Return the ascending indices into `keys` of each value below `key_count`."""
    ends = np.bincount(keys, minlength=key_count).cumsum()
    narrow_keys = keys.astype(np.min_scalar_type(key_count))  # NumPy radix-sorts small integers
    return np.split(np.argsort(narrow_keys, kind="stable"), ends)[:key_count]


def match_detections(
    labels: Mapping[str, GroundTruth],
    detections: Mapping[str, Detections],
    classes: Sequence[str],
    count_difficult: bool = False,
    task: int = 1,
) -> Matches:
    """Match detections to ground truth. Equal scores are ordered by scene, then by row.

    Args:
        labels: the ground truth by scene name. Only these scenes are evaluated.
        detections: the detections by scene name.
        classes: the classes to evaluate.
        count_difficult: count difficult objects too, as the devkit's DOTA 1.5 scripts do.
        task: 1 compares the polygons, and 2 their horizontal bounding boxes.
    """
    gt_records = list(labels.values())
    pred_records = [detections.get(scene, Detections.empty()) for scene in labels]
    objects, difficulty, has_front = _build_table(gt_records, classes, "difficulty", "has_front")
    predictions, scores = _build_table(pred_records, classes, "scores")
    if task == 2:
        objects = replace(objects, polygons=_to_inclusive_bounds(np.trunc(objects.polygons)))
        predictions = replace(predictions, polygons=_to_inclusive_bounds(predictions.polygons))
    order = np.argsort(-scores, kind="stable")
    predictions, scores = predictions[order], scores[order]

    i, j, iou = _find_overlaps(predictions, objects, len(labels))
    is_same_class = predictions.labels[i] == objects.labels[j]
    same_class, other_class = (
        select_best_pairs(len(predictions), i[mask], j[mask], iou[mask])
        for mask in (is_same_class, ~is_same_class)
    )
    settings = list(labels), classes, task, count_difficult
    gt_fields = objects, (difficulty == 0) | count_difficult, has_front > 0
    return Matches(*settings, *gt_fields, predictions, scores, *same_class, *other_class)


def _build_table(
    records: Sequence[GroundTruth | Detections], classes: Sequence[str], *column_names: str
) -> Any:
    """Return a `PolygonTable` of the rows of `records` in `classes`, then each named column."""
    label_by_name = {name: label for label, name in enumerate(classes)}
    names = (name for record in records for name in record.names.tolist())
    labels = np.array([label_by_name.get(name, -1) for name in names], int)
    scene_indices = np.repeat(np.arange(len(records)), [len(record) for record in records])
    polygons = np.concatenate([np.zeros((0, 4, 2)), *(record.corners for record in records)])
    columns = (np.concatenate([[], *(getattr(r, name) for r in records)]) for name in column_names)
    keep = labels >= 0
    return PolygonTable(polygons, scene_indices, labels)[keep], *(c[keep] for c in columns)


def _to_inclusive_bounds(polygons: np.ndarray) -> np.ndarray:
    """Return horizontal boxes that include their last pixel row and column, as in Task 2."""
    return bounds_to_polygons(np.hstack([polygons.min(axis=1), polygons.max(axis=1) + 1]))


def _find_overlaps(
    detections: PolygonTable, objects: PolygonTable, scene_count: int
) -> list[np.ndarray]:
    """Return the detection indices, object indices and IoUs of all overlapping pairs."""
    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    groups = (group_indices(table.scene_indices, scene_count) for table in (detections, objects))
    for rows, gt_rows in zip(*groups, strict=True):
        i, j, iou = find_overlapping_pairs(detections.polygons[rows], objects.polygons[gt_rows])
        pairs.append((rows[i], gt_rows[j], iou))
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]
