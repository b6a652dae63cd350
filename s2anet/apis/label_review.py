"""Detection of likely label errors by comparing a dataset's labels with a model's predictions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from s2anet.apis.detector import Detector
from s2anet.datasets.annotations.classes import match_class_name
from s2anet.errors import UserError
from s2anet.evaluation.label_errors import rank_label_errors
from s2anet.evaluation.matching import match_detections
from s2anet.structures.records import Scene
from s2anet.utils.console import format_name_list, track_progress


def review_labels(
    detector: Detector, scenes: Sequence[Scene], classes: Sequence[str], max_count: int
) -> tuple[list[dict[str, Any]], list[Scene]]:
    """Rank the labels of `scenes`, which have `classes`, by their disagreement with `detector`.

    Returns:
        Up to `max_count` likely label errors, and the labeled scenes. Each scene is renamed to its
        image path, which is how the errors refer to it.
    """
    # A model class that the dataset lacks gets an empty name, so that it matches no label.
    model_classes = tuple(match_class_name(name, classes) or "" for name in detector.classes)
    if not any(model_classes):
        raise UserError(
            f"--model has the classes {format_name_list(detector.classes)}, but the data has "
            f"{format_name_list(classes)}; train a model on this data"
        )
    labeled = [replace(s, name=str(s.image)) for s in scenes if s.objects is not None]
    detections = {}
    for scene in track_progress(labeled, len(labeled), "Detecting"):
        prediction = replace(detector.predict(scene.files[0]), classes=model_classes)
        detections[scene.name] = prediction.within(scene.area)
    labels = {scene.name: scene.objects for scene in labeled if scene.objects is not None}
    label_errors = rank_label_errors(match_detections(labels, detections, classes), max_count)
    scenes_by_name = {scene.name: scene for scene in labeled}
    for label_error in label_errors:
        label_error["label"] = _locate_label(label_error, scenes_by_name[label_error["scene"]])
    return label_errors, labeled


def _locate_label(label_error: dict[str, Any], scene: Scene) -> str:
    """Return the label file to correct, with the object's location in it if there is an object."""
    if "object" not in label_error or not scene.objects:
        return str(scene.label_file or "")
    corners = np.reshape(label_error["object"]["polygon"], (4, 2))
    index = int(np.abs(scene.objects.polygons - corners).sum(axis=(1, 2)).argmin())
    location = scene.locations[index]
    return f"{scene.label_file}, {location.unit} {location.number}"
