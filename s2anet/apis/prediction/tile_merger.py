"""Merging of the detections of overlapping windows into one complete box per object.

NMS alone is not enough: a fragment of an object can outscore the complete box, or overlap it too
little to be suppressed. A box near an interior edge of its window is therefore treated as
truncated, and handled in three steps:

1. It is dropped if another window contains it with enough clearance from its edges.
2. Otherwise it is a fragment of an object that no window contains. Inference is repeated in a
   window centered on that object, after which step 1 drops the fragments.
3. The remaining fragments, of objects too long for any window, are merged into one box.

All coordinates are pixels of the image at the windows' scale. A box's clearance is its distance to
the nearest interior edge of a window, divided by its edge margin. Below 1, the box is truncated.
"""

from collections.abc import Sequence

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from s2anet.structures.boxes import fit_min_area_rectangles, polygons_to_boxes
from s2anet.structures.headings import snap_headings
from s2anet.structures.polygons import find_intersections
from s2anet.structures.records import Detections
from s2anet.structures.windows import Window

# The box of a truncated object can end short of the edge. The edge margin allows for that with a
# constant plus a fraction of the box's length, up to a fraction of the window's side.
MARGIN_PIXELS = 4
MARGIN_LENGTH_FRACTION = 0.1
MAX_MARGIN_FRACTION = 1 / 16
# Above 1, so that two windows with slightly different boxes cannot both drop an object.
SAFE_CLEARANCE = 2
MAX_REINFERENCES_PER_WINDOW = 2  # allocated by descending score
SAME_OBJECT_IOU_THR = 0.5  # of two fragments, within the intersection of their windows


class TileMerger:
    """An accumulator for the detections of one image at one scale.

    Call `add_detections` for each of `windows`, then for each window from `plan_reinference`, and
    finally call `collect_candidates`.

    Args:
        windows: the grid of equally sized windows, from top left to bottom right.
        classes: the model's class names.
    """

    def __init__(self, windows: Sequence[Window], classes: tuple[str, ...]) -> None:
        self._classes = classes
        self._grid_windows = set(windows)
        self._first_window = windows[0]
        self._image_size = np.add(windows[-1][:2], windows[-1][2:4])
        self._max_margin = MAX_MARGIN_FRACTION * max(self._first_window[2:4])
        self._edges = np.array([self._get_interior_edges(window) for window in windows])
        self._complete: list[Detections] = []
        self._complete_clearances: list[np.ndarray] = []
        self._fragments: list[tuple[Detections, Window]] = []
        self._reinference_targets: dict[Window, list[shapely.Geometry]] = {}

    def add_detections(self, window: Window, detections: Detections) -> None:
        """Add the `detections` of `window`, as complete boxes or as fragments."""
        if not len(detections):
            return
        if window in self._reinference_targets:
            targets = shapely.union_all(self._reinference_targets[window])
            detections = detections[shapely.intersects(_to_polygons(detections), targets)]
        edges = self._get_interior_edges(window)
        clearances = self._compute_clearances(detections, edges[None])[:, 0]
        self._complete.append(detections[clearances >= 1])
        self._complete_clearances.append(clearances[clearances >= 1])
        self._add_fragments(detections[clearances < 1], window)

    def plan_reinference(self) -> list[Window]:
        """Return additional windows, centered on the objects that no grid window contains."""
        objects, targets = self._merge_fragments(), self._reinference_targets
        polygons, pending = _to_polygons(objects), np.ones(len(objects), dtype=bool)
        tree = shapely.STRtree(polygons)
        max_window_count = MAX_REINFERENCES_PER_WINDOW * len(self._grid_windows)
        for index in np.argsort(-objects.scores, kind="stable"):
            if not pending[index] or len(targets) >= max_window_count:
                continue
            window = self._center_window(polygons[index])
            nearby = np.union1d(tree.query(_window_to_polygon(window)), [index])
            edges = self._get_interior_edges(window)
            clearances = self._compute_clearances(objects[nearby], edges[None])[:, 0]
            if clearances[nearby == index] >= 0 and window not in self._grid_windows:
                is_contained = (clearances >= SAFE_CLEARANCE) | (nearby == index)
                covered = nearby[pending[nearby] & is_contained]
                targets.setdefault(window, []).extend(polygons[covered])
                pending[covered] = False

        self._edges = np.vstack([self._edges, *map(self._get_interior_edges, targets)])
        fragments, self._fragments = self._fragments, []
        for detections, window in fragments:
            self._add_fragments(detections, window)
        return list(targets)

    def collect_candidates(self) -> tuple[Detections, np.ndarray]:
        """Return the boxes for NMS, and their priorities: scores, down to half at an edge."""
        merged = self._merge_fragments()
        detections = Detections.join([*self._complete, merged], self._classes)
        clearances = np.concatenate([*self._complete_clearances, np.zeros(len(merged))])
        return detections, detections.scores * np.interp(clearances, [0, SAFE_CLEARANCE], [0.5, 1])

    def _get_interior_edges(self, window: Window) -> np.ndarray:
        """Return (left, top, right, bottom), infinite where the edge is the image's border."""
        start, end = np.array(window[:2]), np.add(window[:2], window[2:4])
        return np.r_[
            np.where(start > 0, start, -np.inf), np.where(end < self._image_size, end, np.inf)
        ]

    def _compute_clearances(self, detections: Detections, edges: np.ndarray) -> np.ndarray:
        """Return the (N, M) clearances of N `detections` in the windows with (M, 4) `edges`."""
        corners = detections.corners[:, None]
        to_start, to_end = corners.min(axis=2) - edges[:, :2], edges[:, 2:] - corners.max(axis=2)
        lengths = detections.boxes[:, 2:4].max(axis=1, keepdims=True)
        margins = np.minimum(MARGIN_PIXELS + MARGIN_LENGTH_FRACTION * lengths, self._max_margin)
        return np.minimum(to_start, to_end).min(axis=2) / margins

    def _add_fragments(self, truncated: Detections, window: Window) -> None:
        """Store the `truncated` boxes of `window` that no overlapping window safely contains."""
        edges, all_edges = self._get_interior_edges(window), self._edges
        overlaps = ((all_edges[:, :2] < edges[2:]) & (all_edges[:, 2:] > edges[:2])).all(axis=1)
        best_clearances = self._compute_clearances(truncated, all_edges[overlaps]).max(axis=1)
        fragments = truncated[best_clearances < SAFE_CLEARANCE]
        if len(fragments):
            self._fragments.append((fragments, window))

    def _center_window(self, polygon: shapely.Polygon) -> Window:
        center = np.reshape(polygon.bounds, (2, 2)).mean(axis=0)
        size = np.array(self._first_window[2:4])
        x, y = (center - size / 2).clip(0, self._image_size - size).round().astype(int).tolist()
        return self._first_window._replace(x=x, y=y)

    def _merge_fragments(self) -> Detections:
        """Return one box per fragmented object, with the attributes of its best fragment."""
        fragments = Detections.join([part for part, _ in self._fragments], self._classes)
        if not len(fragments):
            return fragments
        windows = np.array(
            [_window_to_polygon(window) for part, window in self._fragments for _ in part.scores]
        )
        groups = _find_components(len(fragments), *_match_fragments(fragments, windows))
        merged = fragments[np.array([group[fragments.scores[group].argmax()] for group in groups])]
        for index, group in enumerate(groups):
            if len(group) > 1:
                polygons = _to_polygons(fragments[group])
                merged.boxes[index] = _enclose_fragments(polygons, windows[group])
        if merged.headings is not None:
            merged.headings[:] = snap_headings(merged.headings, merged.boxes)
        return merged


def _enclose_fragments(fragments: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return the box around the polygons `fragments`, each detected in its polygon of `windows`.

    A small fragment's box is unreliable, so it counts only outside the windows of larger ones.
    """
    parts, covered = [], shapely.Polygon()
    for index in np.argsort(-shapely.area(fragments)):
        parts.append(fragments[index].intersection(windows[index]).difference(covered))
        covered = covered.union(windows[index])
    collection = shapely.geometrycollections(parts if shapely.area(parts).any() else fragments)
    return polygons_to_boxes(fit_min_area_rectangles(np.array([collection])))[0]


def _match_fragments(fragments: Detections, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs of `fragments` that coincide where their `windows` overlap."""
    # Fragments and overlaps are dilated, so that fragments also match where windows only touch.
    polygons = shapely.buffer(_to_polygons(fragments), MARGIN_PIXELS, join_style="mitre")
    i, j, _ = find_intersections(polygons, polygons)
    is_same_class = fragments.labels[i] == fragments.labels[j]
    is_candidate = (i < j) & is_same_class & ~shapely.equals(windows[i], windows[j])
    i, j = i[is_candidate], j[is_candidate]
    overlaps = shapely.buffer(shapely.intersection(windows[i], windows[j]), 1, join_style="mitre")
    a, b = shapely.intersection(polygons[i], overlaps), shapely.intersection(polygons[j], overlaps)
    intersection_areas = shapely.area(shapely.intersection(a, b))
    union_areas = shapely.area(a) + shapely.area(b) - intersection_areas
    is_match = intersection_areas > SAME_OBJECT_IOU_THR * union_areas
    return i[is_match], j[is_match]


def _find_components(node_count: int, i: np.ndarray, j: np.ndarray) -> list[np.ndarray]:
    """Return the node indices of each connected component of the graph with edges `(i, j)`."""
    graph = coo_array((np.ones(len(i)), (i, j)), (node_count, node_count))
    _, labels = connected_components(graph)
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])


def _to_polygons(detections: Detections) -> np.ndarray:
    return shapely.polygons(detections.corners)


def _window_to_polygon(window: Window) -> shapely.Polygon:
    return shapely.box(window.x, window.y, window.x + window.width, window.y + window.height)
