"""Precision-recall curves, DOTA's official AP, and the other common AP definitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from s2anet.evaluation.matching import Matches, Outcome, group_indices

# The IoU thresholds, in percent, that each AP averages over.
IOU_THRESHOLDS = {"AP50": [50], "AP75": [75], "AP50_95": list(range(50, 100, 5))}
AP_METHODS = ("voc07", "area")  # properties of PrecisionRecallCurve
OFFICIAL_AP_KEY = "AP50_voc07"


@dataclass(frozen=True, eq=False)
class PrecisionRecallCurve:
    """The recall and the interpolated precision at each true positive."""

    recall: np.ndarray
    precision: np.ndarray

    def sample_precision(self, recalls: np.ndarray) -> np.ndarray:
        """Return the precision at each of `recalls`, which is 0 beyond the maximum recall."""
        return np.append(self.precision, 0)[np.searchsorted(self.recall, recalls)]

    @property
    def voc07(self) -> float:
        """The 11-point AP of VOC 2007."""
        # As in the devkit, k * 0.1 rounds to slightly above 0.3, 0.6 and 0.7.
        return float(self.sample_precision(np.arange(11) * 0.1).mean())

    @property
    def area(self) -> float:
        """The area under the curve, which is the AP of VOC 2012."""
        return float(np.sum(self.precision * np.diff(self.recall, prepend=0)))


def compute_curves(
    outcomes: np.ndarray, labels: np.ndarray, gt_counts: np.ndarray
) -> dict[int, PrecisionRecallCurve]:
    """Return the curve of each class that has objects, by class index.

    Args:
        outcomes: (n,) `Outcome` of each detection, sorted by descending score.
        labels: (n,) class index of each detection.
        gt_counts: the number of objects in each class.
    """
    is_counted = outcomes != Outcome.IGNORED
    is_true_positive = outcomes[is_counted] == Outcome.TRUE_POSITIVE
    curves = {}
    for label, indices in enumerate(group_indices(labels[is_counted], len(gt_counts))):
        if gt_counts[label]:
            ranks = np.flatnonzero(is_true_positive[indices]) + 1
            true_positives = np.arange(1, len(ranks) + 1)
            precision = np.maximum.accumulate((true_positives / ranks)[::-1])[::-1]
            curves[label] = PrecisionRecallCurve(true_positives / gt_counts[label], precision)
    return curves


def compute_curves_at_iou(matches: Matches, threshold: float) -> dict[int, PrecisionRecallCurve]:
    """Return each class's curve for `matches` at the IoU `threshold`."""
    outcomes = matches.compute_outcomes(threshold)
    return compute_curves(outcomes, matches.detections.labels, matches.gt_counts)


def compute_ap_metrics(matches: Matches) -> dict[str, Any]:
    """Return the AP fields of metrics.json for `matches`. `mAP` is None without objects."""
    curves = {p: compute_curves_at_iou(matches, p / 100) for p in IOU_THRESHOLDS["AP50_95"]}
    detection_counts = np.bincount(matches.detections.labels, minlength=len(matches.classes))
    aps = {
        label: {
            f"{key}_{method}": fmean(getattr(curves[p][label], method) for p in percents)
            for key, percents in IOU_THRESHOLDS.items()
            for method in AP_METHODS
        }
        for label in curves[50]
    }
    means = average_rows(list(aps.values()))
    classes = {
        matches.classes[label]: {
            "objects": int(matches.gt_counts[label]),
            "detections": int(detection_counts[label]),
            **row,
        }
        for label, row in aps.items()
    }
    return {
        "mAP": means.get(OFFICIAL_AP_KEY),
        "means": means,
        "classes": classes,
        "classes_without_objects": [name for name in matches.classes if name not in classes],
        "scenes": len(matches.scenes),
        "task": matches.task,
        "count_difficult": matches.count_difficult,
    }


def average_rows(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each key over `rows`."""
    return {key: fmean(row[key] for row in rows) for key in rows[0]} if rows else {}
