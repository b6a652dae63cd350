"""The score thresholds that maximize F1, with the error rates and confusion matrix at them."""

from typing import Any

import numpy as np

from s2anet.evaluation.matching import FALSE_POSITIVE_KINDS, Matches, Outcome, group_indices


class OperatingPoint:
    """The detections of `matches`, filtered at each class's best-F1 score threshold.

    A class without true positives uses the best global threshold, so that its false positives
    are still reported.
    """

    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        scores, outcomes = matches.scores, matches.outcomes
        self._gt_counts = matches.gt_counts.tolist()
        self._class_indices = group_indices(matches.detections.labels, len(matches.classes))
        threshold = _find_best_threshold(scores, outcomes, sum(self._gt_counts))
        self.global_threshold = float(scores.min(initial=0)) if threshold is None else threshold
        thresholds = (
            _find_best_threshold(scores[indices], outcomes[indices], gt_count)
            for indices, gt_count in zip(self._class_indices, self._gt_counts, strict=True)
        )
        self.thresholds = np.array([self.global_threshold if t is None else t for t in thresholds])
        self.keep_mask = scores >= self.thresholds[matches.detections.labels]
        self.missed_mask = matches.find_missed(self.keep_mask & (outcomes == Outcome.TRUE_POSITIVE))

    def compute_class_rates(self, label: int) -> dict[str, float]:
        """Return the threshold, F1, precision, recall and error counts of the class `label`."""
        indices = self._class_indices[label]
        outcomes = self.matches.outcomes[indices[self.keep_mask[indices]]]
        return _compute_rates(float(self.thresholds[label]), outcomes, self._gt_counts[label])

    def compute_global_rates(self) -> dict[str, float]:
        """Return the same fields for all classes together, at `global_threshold`."""
        outcomes = self.matches.outcomes[self.matches.scores >= self.global_threshold]
        return _compute_rates(self.global_threshold, outcomes, sum(self._gt_counts))

    def compute_confusion_matrix(self) -> dict[str, Any]:
        """Return the class names and the matrix of ground truth (rows) by detections (columns).

        The last column counts missed objects, and the last row false positives. Each object and
        detection that is not ignored appears once.
        """
        matches, class_count = self.matches, len(self.matches.classes)
        outcomes, labels = matches.outcomes, matches.detections.labels
        is_paired = self.keep_mask & (outcomes == Outcome.TRUE_POSITIVE)
        is_wrong_class = self.keep_mask & (outcomes == Outcome.WRONG_CLASS)
        is_paired[matches.find_best_detections(self.missed_mask, is_wrong_class)] = True
        is_unpaired = self.keep_mask & ~is_paired & np.isin(outcomes, FALSE_POSITIVE_KINDS)

        matrix = np.zeros((class_count + 1, class_count + 1), dtype=int)
        gt_labels = matches.objects.labels[matches.targets[is_paired]]
        np.add.at(matrix, (gt_labels, labels[is_paired]), 1)
        matrix[:-1, -1] = matches.count_per_class(matches.find_missed(is_paired))
        matrix[-1, :-1] = np.bincount(labels[is_unpaired], minlength=class_count)
        return {"classes": list(matches.classes), "matrix": matrix.tolist()}


def _find_best_threshold(scores: np.ndarray, outcomes: np.ndarray, gt_count: int) -> float | None:
    """Return the minimum score to keep for the highest F1, or None without true positives."""
    true_positives = np.cumsum(outcomes == Outcome.TRUE_POSITIVE)
    if not true_positives.any():
        return None
    f1 = 2 * true_positives / (np.cumsum(outcomes != Outcome.IGNORED) + gt_count)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold separates equal scores
    return float(scores[f1.argmax()])


def _compute_rates(threshold: float, outcomes: np.ndarray, gt_count: int) -> dict[str, float]:
    true_positives = int(np.sum(outcomes == Outcome.TRUE_POSITIVE))
    detection_count = int(np.sum(outcomes != Outcome.IGNORED))
    return {
        "threshold": threshold,
        "f1": 2 * true_positives / (detection_count + gt_count),
        "precision": true_positives / max(detection_count, 1),
        "recall": true_positives / gt_count,
        "missed": gt_count - true_positives,
        "false_alarms": detection_count - true_positives,
    }
