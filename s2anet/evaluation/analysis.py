"""The contents of metrics.json: the APs, their breakdowns and the worst errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from s2anet.evaluation import average_precision, breakdown
from s2anet.evaluation.average_precision import compute_curves_at_iou
from s2anet.evaluation.matching import FALSE_POSITIVE_KINDS, Matches, group_indices
from s2anet.evaluation.operating_point import OperatingPoint
from s2anet.structures.polygon_iou import compute_paired_iou

MAX_ERRORS_PER_KIND = 6  # the report may read a full scene for each
CURVE_RECALLS = np.arange(101) / 100


def analyze_matches(matches: Matches, notes: Sequence[str] = ()) -> dict[str, Any]:
    """Return the contents of metrics.json for `matches`. `notes` are warnings about the input."""
    metrics = average_precision.compute_ap_metrics(matches) | {"notes": list(notes)}
    if metrics["mAP"] is None:
        return metrics
    point, ap_losses = OperatingPoint(matches), breakdown.compute_ap_losses(matches)
    names = {label: matches.classes[label] for label in ap_losses}
    curves = {f"AP{percent}": compute_curves_at_iou(matches, percent / 100) for percent in (50, 75)}
    return metrics | {
        "lost": {
            "mean": average_precision.average_rows(list(ap_losses.values())),
            "classes": {name: ap_losses[label] for label, name in names.items()},
        },
        "best_f1": {
            "single": point.compute_global_rates(),
            "classes": {name: point.compute_class_rates(label) for label, name in names.items()},
        },
        "confusion": point.compute_confusion_matrix(),
        **breakdown.compute_shape_breakdowns(matches),
        "worst_errors": _find_worst_errors(point),
        "curves": {
            name: {
                key: class_curves[label].sample_precision(CURVE_RECALLS).round(4).tolist()
                for key, class_curves in curves.items()
            }
            for label, name in names.items()
        },
    }


def _find_worst_errors(point: OperatingPoint) -> list[dict[str, Any]]:
    """Describe the top-scoring false positives and the clearest misses at `point`."""
    matches, class_count = point.matches, len(point.matches.classes)
    is_drawable = point.keep_mask & np.isfinite(matches.detections.polygons).all(axis=(1, 2))
    errors = []
    for kind in FALSE_POSITIVE_KINDS:
        ranked = np.flatnonzero(is_drawable & (matches.outcomes == kind))
        for index in _select_round_robin(ranked, matches.detections.labels, class_count):
            gt_index = matches.targets[index]
            errors.append(_describe_error(matches, kind.name.lower(), index, gt_index))

    # Objects that no detection targets come first. Within each group, larger ones come first.
    detection_indices = np.full(len(matches.objects), -1)
    best = matches.find_best_detections(point.missed_mask, np.ones_like(is_drawable))
    detection_indices[matches.targets[best]] = best
    sizes = breakdown.compute_sizes(matches.objects.polygons)
    ranked = np.lexsort((-sizes, detection_indices >= 0))
    ranked = ranked[point.missed_mask[ranked]]
    for gt_index in _select_round_robin(ranked, matches.objects.labels, class_count):
        errors.append(_describe_error(matches, "missed", detection_indices[gt_index], gt_index))
    return errors


def _select_round_robin(ranked: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Select each class's first of `ranked`, then its second, as mAP weights classes equally."""
    rank_in_class = np.zeros(len(ranked), dtype=int)
    for indices in group_indices(labels[ranked], class_count):
        rank_in_class[indices] = np.arange(len(indices))
    return ranked[np.argsort(rank_in_class, kind="stable")[:MAX_ERRORS_PER_KIND]]


def _describe_error(matches: Matches, kind: str, index: int, gt_index: int) -> dict[str, Any]:
    """Describe the detection `index` and the object `gt_index`. Either may be -1."""
    error = {"kind": kind, **matches.describe_pair(index, gt_index)}
    if index >= 0 and gt_index >= 0:
        pair = matches.detections.polygons[[index]], matches.objects.polygons[[gt_index]]
        # The IoU of a self-intersecting polygon can exceed 1.
        error["iou"] = min(round(float(compute_paired_iou(*pair)[0]), 4), 1)
    return error
