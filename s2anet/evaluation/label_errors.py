"""Ranking of likely label errors, from a model's disagreements with the ground truth."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import shapely

from s2anet.evaluation.matching import MATCH_IOU, Matches, Outcome, group_indices
from s2anet.structures.boxes import boxes_to_polygons, polygons_to_boxes
from s2anet.structures.polygons import to_shapes

UNLABELED_IOU = 0.25  # a detection below this IoU with every label is of an unlabeled object
MIN_ROTATED_IOU = 0.55  # between a detection and its label, after rotating the label
MIN_IOU_GAIN, CERTAIN_IOU_GAIN = 0.1, 0.35  # from rotating the label


class _Candidate(NamedTuple):
    suspicion: float
    kind: str
    detection_index: int
    gt_index: int  # -1 for a missing label


def rank_label_errors(matches: Matches, max_count: int) -> list[dict[str, Any]]:
    """Describe up to `max_count` label errors in `matches`, the most likely first.

    Each has a `kind` ("missing", "wrong_class" or "turned") and a `suspicion` from 0 to 1.
    """
    confidence, iou_gains = _calibrate_scores(matches), _compute_rotation_gains(matches)
    max_iou = np.maximum(matches.iou, matches.other_class_iou)
    is_unlabeled = (max_iou < UNLABELED_IOU) & (iou_gains < MIN_IOU_GAIN)
    class_evidence = _compute_class_margins(matches)
    angle_evidence = np.interp(iou_gains, [MIN_IOU_GAIN, CERTAIN_IOU_GAIN], [0, 1])
    # An overlapping label confirms that the object exists, so the confidence matters less.
    suspicions = {
        "missing": (confidence * is_unlabeled, np.full(len(confidence), -1)),
        "wrong_class": (np.sqrt(confidence) * class_evidence, matches.other_class_gt_indices),
        "turned": (np.sqrt(confidence) * angle_evidence, matches.gt_indices),
    }
    candidates = [
        _Candidate(float(values[index]), kind, index, int(gt_indices[index]))
        for kind, (values, gt_indices) in suspicions.items()
        for index in np.flatnonzero(values > 0).tolist()
    ]
    ranked = islice(_drop_duplicates(sorted(candidates, reverse=True)), max_count)
    return [
        {"kind": kind, "suspicion": round(suspicion, 4), **matches.describe_pair(index, gt_index)}
        for suspicion, kind, index, gt_index in ranked
    ]


def _calibrate_scores(matches: Matches) -> np.ndarray:
    """Return a confidence for each detection that is comparable between classes.

    It is the fraction of the class's true positives that the detection outscores, multiplied by
    the precision at its score.
    """
    confidence, is_counted = np.zeros(len(matches.scores)), matches.outcomes != Outcome.IGNORED
    for indices in group_indices(matches.detections.labels, len(matches.classes)):
        true_positives = np.cumsum(matches.outcomes[indices] == Outcome.TRUE_POSITIVE)
        if len(indices) and (total := true_positives[-1]):
            precision = (true_positives + 1) / (np.cumsum(is_counted[indices]) + 2)
            confidence[indices] = precision * (total - true_positives + 1) / (total + 2)
    return confidence


def _compute_class_margins(matches: Matches) -> np.ndarray:
    """Return each wrong-class detection's relative score margin over the label's class."""
    gt_scores = np.zeros(len(matches.objects) + 1)  # the last element serves the index -1
    supports_label = matches.iou > UNLABELED_IOU
    np.maximum.at(gt_scores, matches.gt_indices[supports_label], matches.scores[supports_label])
    is_wrong_class = (matches.other_class_iou > MATCH_IOU) & (matches.iou < MATCH_IOU)
    is_wrong_class &= np.append(matches.is_counted, False)[matches.other_class_gt_indices]
    margins = 1 - gt_scores[matches.other_class_gt_indices] / np.maximum(matches.scores, 1e-9)
    return np.where(is_wrong_class, margins.clip(min=0), 0)


def _compute_rotation_gains(matches: Matches) -> np.ndarray:
    """Return each detection's IoU gain when its label is rotated to the detection's angle."""
    gains, indices = np.zeros(len(matches.scores)), np.flatnonzero(matches.gt_indices >= 0)
    indices = indices[matches.is_counted[matches.gt_indices[indices]]]
    polygons = matches.detections.polygons[indices]
    gt_boxes = polygons_to_boxes(matches.objects.polygons[matches.gt_indices[indices]], "axis")
    gt_boxes[:, 4] = polygons_to_boxes(polygons, "axis")[:, 4]
    a, b = to_shapes(polygons), to_shapes(boxes_to_polygons(gt_boxes))
    intersection = shapely.area(shapely.intersection(a, b))
    iou = intersection / np.maximum(shapely.area(a) + shapely.area(b) - intersection, 1e-9)
    gains[indices] = np.where(iou > MIN_ROTATED_IOU, iou - matches.iou[indices], 0)
    return gains


def _drop_duplicates(candidates: Iterable[_Candidate]) -> Iterator[_Candidate]:
    """Yield the `candidates` whose detection and label have not been yielded yet."""
    used_detections, used_labels = set[int](), set[int]()
    for candidate in candidates:
        if candidate.detection_index in used_detections or candidate.gt_index in used_labels:
            continue
        used_detections.add(candidate.detection_index)
        if candidate.gt_index >= 0:
            used_labels.add(candidate.gt_index)
        yield candidate
