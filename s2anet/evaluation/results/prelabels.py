"""Export of detections as pre-labels, to be corrected in a labeling tool."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from s2anet.datasets.annotations.formats import WRITERS
from s2anet.datasets.annotations.writing import LabeledImage
from s2anet.datasets.directory_names import ROOT_SPLIT
from s2anet.structures.records import Detections, GroundTruth
from s2anet.utils.console import format_count, print_message
from s2anet.utils.filesystem import stage_directory


def write_prelabels(
    output_directory: Path, predictions: Sequence[Detections], label_format: str, min_score: float
) -> None:
    """Write the `predictions` that reach `min_score` to `output_directory`, in `label_format`."""
    images = [_to_labeled_image(p[p.scores >= min_score]) for p in predictions]
    with stage_directory(output_directory) as staging_directory:
        WRITERS[label_format](staging_directory, {ROOT_SPLIT: images}, predictions[0].classes)
    object_count = format_count(sum(len(image.objects or ()) for image in images), "object")
    print_message(f"{object_count} with score >= {min_score:g} became pre-labels.")


def _to_labeled_image(detections: Detections) -> LabeledImage:
    path, size = detections.image.path, (detections.image.width, detections.image.height)
    objects = GroundTruth(detections.corners, detections.names, np.zeros(len(detections), int))
    return LabeledImage(path.stem, path, size, objects, detections.scores)
