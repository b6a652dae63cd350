"""The DOTA devkit's protocol as slow reference loops, independent of the package."""

import numpy as np
import shapely


def triangulate(polygon):
    """Return the signed triangles from the origin to each edge of `polygon`, and its area."""
    triangles = [shapely.Polygon([(0, 0), polygon[k - 1], polygon[k]]) for k in range(4)]
    signed = [(t, 1 if t.exterior.is_ccw else -1) for t in triangles if t.area > 1e-9]
    area = sum(sign * triangle.area for triangle, sign in signed)
    return [(triangle, sign if area > -1e-9 else -sign) for triangle, sign in signed], abs(area)


def compute_polygon_iou(a, b):
    """Return the Task 1 IoU of the (4, 2) polygons `a` and `b`."""
    if (a.min(axis=0) > b.max(axis=0)).any() or (b.min(axis=0) > a.max(axis=0)).any():
        return 0
    (triangles_a, area_a), (triangles_b, area_b) = triangulate(a), triangulate(b)
    intersection = sum(
        s * t * shapely.intersection(p, q, grid_size=1e-11).area
        for p, s in triangles_a
        for q, t in triangles_b
    )
    with np.errstate(divide="ignore"):
        return (
            np.float64(intersection) / (area_a + area_b - intersection)
            if abs(intersection) > 1e-7
            else 0
        )


def compute_horizontal_iou(detected, gt_polygon):
    """Return the Task 2 IoU, with `gt_polygon` truncated to integers."""
    a = [*detected.min(axis=0), *detected.max(axis=0)]
    b = [int(value) for value in (*gt_polygon.min(axis=0), *gt_polygon.max(axis=0))]

    def compute_area(left, top, right, bottom):
        return max(right - left + 1, 0) * max(bottom - top + 1, 0)

    intersection = compute_area(*np.maximum(a, b)[:2], *np.minimum(a, b)[2:])
    return intersection / (compute_area(*a) + compute_area(*b) - intersection)


def compute_aps(labels, detections, name, count_difficult=False, task=1):
    """Return all APs of the class `name`, keyed as in metrics.json."""
    iou = compute_polygon_iou if task == 1 else compute_horizontal_iou
    rows, gt_count = [], 0
    for scene, objects in labels.items():
        class_objects = objects[objects.names == name]
        ignored = [flag != 0 and not count_difficult for flag in class_objects.difficulty]
        gt_count += ignored.count(False)
        detected = detections[scene][detections[scene].names == name]
        for polygon, score in zip(detected.corners, detected.scores, strict=True):
            ious = [iou(polygon, other) for other in class_objects.polygons] or [0]
            best = ious.index(max(ious))
            rows.append((score, ious[best], (scene, best), bool(ignored) and ignored[best]))
    rows.sort(key=lambda row: -row[0])

    aps_by_iou = {
        percent: compute_voc_aps(rows, gt_count, percent / 100) for percent in range(50, 100, 5)
    }
    aps = {
        "AP50": aps_by_iou[50],
        "AP75": aps_by_iou[75],
        "AP50_95": np.mean(list(aps_by_iou.values()), axis=0),
    }
    return {
        f"{key}_{method}": value
        for key, pair in aps.items()
        for method, value in zip(("voc07", "area"), pair, strict=True)
    }


def compute_voc_aps(rows, gt_count, threshold):
    """Return the VOC07 and area APs of the sorted `rows` at the IoU `threshold`."""
    matched, false_positives, points = set(), 0, []
    for _, iou, target, ignored in rows:
        if iou > threshold and ignored:
            continue
        if iou > threshold and target not in matched:
            matched.add(target)
        else:
            false_positives += 1
        points.append((len(matched) / gt_count, len(matched) / (len(matched) + false_positives)))

    def interpolate_precision(min_recall):
        return max((precision for recall, precision in points if recall >= min_recall), default=0)

    voc07 = sum(interpolate_precision(k * 0.1) for k in range(11)) / 11
    return voc07, sum(
        interpolate_precision(k / gt_count) for k in range(1, gt_count + 1)
    ) / gt_count
