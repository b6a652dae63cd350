"""Breakdowns of the official AP by error kind, object size and aspect ratio."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from s2anet.evaluation.average_precision import compute_curves
from s2anet.evaluation.matching import FALSE_POSITIVE_KINDS, Matches, Outcome
from s2anet.structures.polygon_iou import compute_signed_areas

SIZE_BINS = (0, 16, 32, 96, 256)  # COCO's 32 and 96, extended both ways for aerial images
ASPECT_RATIO_BINS = (1, 1.5, 3, 5)


def compute_ap_losses(matches: Matches) -> dict[int, dict[str, float]]:
    """Return each class's AP gains as the error kinds in `matches` are corrected in sequence.

    A false positive is corrected by dropping it, except that the top-scoring one on a missed
    object becomes a true positive. The remainder is `missed`, so the AP and the gains sum to 1.
    """
    outcomes, labels = matches.outcomes.copy(), matches.detections.labels.copy()
    gt_counts = matches.gt_counts
    aps = {label: c.voc07 for label, c in compute_curves(outcomes, labels, gt_counts).items()}
    losses: dict[int, dict[str, float]] = {label: {} for label in aps}
    for kind in FALSE_POSITIVE_KINDS:
        error_mask = outcomes == kind
        missed_mask = matches.find_missed(outcomes == Outcome.TRUE_POSITIVE)
        corrected = matches.find_best_detections(missed_mask, error_mask)
        outcomes[error_mask], outcomes[corrected] = Outcome.IGNORED, Outcome.TRUE_POSITIVE
        labels[corrected] = matches.objects.labels[matches.targets[corrected]]
        for label, curve in compute_curves(outcomes, labels, gt_counts).items():
            losses[label][kind.name.lower()], aps[label] = curve.voc07 - aps[label], curve.voc07
    return {label: {**row, "missed": 1 - aps[label]} for label, row in losses.items()}


def compute_sizes(polygons: np.ndarray) -> np.ndarray:
    """Return the square root of the area of (n, 4, 2) `polygons`."""
    return np.sqrt(np.abs(compute_signed_areas(polygons)))


def _compute_aspect_ratios(polygons: np.ndarray) -> np.ndarray:
    """Divide the longer pair of opposite sides of (n, 4, 2) `polygons` by the shorter pair."""
    sides = np.hypot(*(polygons - np.roll(polygons, 1, axis=1)).T)
    first, second = sides[:2] + sides[2:]
    return np.maximum(first, second) / np.minimum(first, second).clip(min=1e-9)


def compute_shape_breakdowns(matches: Matches) -> dict[str, list[dict[str, Any]]]:
    """Return the `by_size` and `by_aspect_ratio` fields of metrics.json for `matches`."""
    return {
        "by_size": _compute_binned_ap(matches, compute_sizes, SIZE_BINS),
        "by_aspect_ratio": _compute_binned_ap(matches, _compute_aspect_ratios, ASPECT_RATIO_BINS),
    }


def _compute_binned_ap(
    matches: Matches, measure: Callable[[np.ndarray], np.ndarray], bin_starts: Sequence[float]
) -> list[dict[str, Any]]:
    """Return the APs of `matches` in each bin of `measure(polygons)`, from `bin_starts`.

    As in COCO, a true positive is binned by its object, and a false positive by its own polygon.
    """
    with np.errstate(all="ignore"):  # a diverged model's boxes may be infinite
        gt_bins = np.digitize(measure(matches.objects.polygons), bin_starts[1:])
        detection_bins = np.digitize(measure(matches.detections.polygons), bin_starts[1:])
    is_true_positive = matches.outcomes == Outcome.TRUE_POSITIVE
    detection_bins[is_true_positive] = gt_bins[matches.targets[is_true_positive]]

    rows: list[dict[str, Any]] = []
    for index, (start, end) in enumerate(zip(bin_starts, [*bin_starts[1:], None], strict=True)):
        gt_counts = matches.count_per_class(matches.is_counted & (gt_bins == index))
        mask = detection_bins == index
        curves = compute_curves(matches.outcomes[mask], matches.detections.labels[mask], gt_counts)
        classes = {
            matches.classes[label]: {"objects": int(gt_counts[label]), "AP50_voc07": curve.voc07}
            for label, curve in curves.items()
        }
        mean_ap = fmean(curve.voc07 for curve in curves.values()) if curves else None
        row: dict[str, Any] = {"from": start, "to": end, "objects": int(gt_counts.sum())}
        rows.append(row | {"mAP": mean_ap, "classes": classes})
    return rows
