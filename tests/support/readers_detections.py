"""Construction of `Detections` from corners, as the result file reader builds them."""

import numpy as np

from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.records import Detections


def build_quad_detections(quads, names, scores):
    """Build detections from (n, 4, 2) `quads`, with the sorted unique `names` as classes."""
    classes, labels = np.unique(names, return_inverse=True)
    with np.errstate(all="ignore"):  # evaluation accepts corners of any magnitude
        boxes = polygons_to_boxes(quads)
    return Detections(boxes, scores, labels, tuple(classes.tolist()), quads=quads)
