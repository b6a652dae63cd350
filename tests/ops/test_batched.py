"""The batched operators of the fixed-shape training step."""

import cv2
import numpy as np
import pytest
import shapely
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from s2anet.ops.boxes import find_enclosing_boxes, match_boxes
from s2anet.ops.patches import warp_patches
from s2anet.structures.boxes import boxes_to_polygons
from tests.support.oracles import make_random_boxes

pytestmark = pytest.mark.usefixtures("backend")


def test_match_boxes_batched_equals_per_image():
    anchors = make_random_boxes(3 * 300, 200).view(3, 300, 5)
    objects = [make_random_boxes(count, 200) for count in (21, 0, 9)]
    padded = torch.stack([F.pad(boxes, (0, 0, 0, 27 - len(boxes))) for boxes in objects])
    per_image = zip(*map(match_boxes, anchors, objects), strict=True)
    assert_close(match_boxes(anchors, padded), tuple(map(torch.stack, per_image)), atol=0, rtol=0)


def test_find_enclosing_boxes_equals_shapely():
    points, boxes = torch.rand(300, 2) * 100, make_random_boxes(2 * 30, 100).view(2, 30, 5)
    labels = torch.randint(-1, 4, (2, 30))  # -1 and 3 are not classes
    boxes[0, 3], boxes[1, 5, 4] = 0, torch.nan
    expected = np.full((2, 300, 3), -1)
    for image, index in reversed(list(np.ndindex(2, 30))):
        box, label = boxes[image, index].cpu().numpy(), int(labels[image, index])
        if 0 <= label < 3 and np.isfinite(box).all():
            polygon = shapely.Polygon(boxes_to_polygons(box[None])[0])
            expected[image, shapely.contains_xy(polygon, points.cpu().numpy()), label] = index
    assert (expected >= 0).sum() > 100
    assert find_enclosing_boxes(points, boxes, labels, 3).tolist() == expected.tolist()
    assert (find_enclosing_boxes(points, boxes[:, :0], labels[:, :0], 3) == -1).all()


@pytest.mark.parametrize("image_size", [24, 31])
def test_warp_patches_equals_opencv(image_size):
    rng, shapes = np.random.default_rng(0), [(20, 33), (41, 17)]
    images = [cv2.blur(rng.integers(256, size=(*s, 3), dtype=np.uint8), (3, 3)) for s in shapes]
    tile_indices = rng.integers(2, size=(2, 2, 2))
    tiles = np.array([(0, *shapes[0]), (images[0].size, *shapes[1])])[tile_indices]
    affines = rng.uniform(-0.8, 0.8, (2, 2, 2, 2, 3)) + np.array([0, 0, 10])
    colors = rng.uniform(-0.3, 0.3, (2, 2, 2, 3, 4)) * [1, 1, 1, 100] + 1.2 * np.eye(3, 4)
    pool = torch.tensor(np.concatenate([image.ravel() for image in images]))
    matrices = (torch.tensor(values, dtype=torch.float32) for values in (affines, colors))
    actual = warp_patches(pool, torch.tensor(tiles), *matrices, image_size).cpu().numpy()

    cells, flags = np.arange(image_size) * 2 // image_size, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for cell in np.ndindex(2, 2, 2):
        source = images[tile_indices[cell]].astype(np.float32)
        warped = cv2.warpAffine(source, affines[cell], (image_size, image_size), flags=flags)
        expected = cv2.transform(warped, colors[cell]).clip(0, 255)
        region = np.ix_(cells == cell[1], cells == cell[2])
        # OpenCV 4 rounds coordinates to 1/32 of a pixel.
        errors = np.abs(actual[cell[0]][region] - expected[region])
        assert errors.max() < 6 and errors.mean() < 0.6


@pytest.mark.parametrize("tile", [(-1, 2, 2), (1, 2, 2), (0, -2, 2), (0, 2**20, 2**20)])
@pytest.mark.parametrize("scale", [1, torch.nan, 3e38])
def test_warp_patches_with_invalid_tile_reads_nothing_outside_pool(tile, scale):
    pool, tiles = torch.full((12,), 200, dtype=torch.uint8), torch.tensor(tile).view(1, 1, 1, 3)
    affines, colors = (torch.eye(*shape)[None, None, None] for shape in ((2, 3), (3, 4)))
    assert not warp_patches(pool, tiles, affines * scale, colors, 4).any()
