"""The heading accuracy of true positives."""

from collections.abc import Collection
from typing import Any

import numpy as np

from s2anet.evaluation.matching import Matches, Outcome
from s2anet.structures.headings import compute_angle_error, polygons_to_headings

TOLERANCE_DEGREES = 30


def score_headings(matches: Matches, classes: Collection[str]) -> dict[str, Any]:
    """Return the `heading` field of metrics.json for `classes`, or {} if there are none.

    `matched` counts the true positives whose label defines a heading. `right` is the fraction of
    them within `TOLERANCE_DEGREES` of it, and `reversed` the same for the opposite heading.
    """
    if not classes:
        return {}
    indices = np.flatnonzero(matches.outcomes == Outcome.TRUE_POSITIVE)
    indices = indices[matches.has_front[matches.gt_indices[indices]]]
    detections, objects = matches.detections[indices], matches.objects[matches.gt_indices[indices]]
    headings = map(polygons_to_headings, (detections.polygons, objects.polygons))
    errors = np.degrees(compute_angle_error(*headings))
    rows = {}
    for label, name in enumerate(matches.classes):
        if name in classes:
            class_errors = errors[objects.labels == label]
            rows[name] = {
                "matched": len(class_errors),
                "right": _compute_fraction(class_errors <= TOLERANCE_DEGREES),
                "reversed": _compute_fraction(class_errors >= 180 - TOLERANCE_DEGREES),
            }
    return {"heading": rows} if rows else {}


def _compute_fraction(mask: np.ndarray) -> float | None:
    return float(mask.mean()) if len(mask) else None
