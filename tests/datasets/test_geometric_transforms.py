"""RandomQuarterTurn, RandomRotate and RandomPatch."""

import numpy as np
import pytest

from s2anet.datasets import LoadBoxes, RandomPatch, RandomQuarterTurn, RandomRotate
from s2anet.errors import UserError
from tests.support.scenes import compute_pixel_iou, render_boxes

BOX = (40, 30, 50, 16, 0.4)


def load_sample(label=0):
    image, labels = render_boxes((120, 80), [BOX]), np.array([label])
    return LoadBoxes()(
        {"img": image, "boxes": np.array([BOX]), "labels": labels, "classes": ("ship", "tank")}
    )


def test_random_quarter_turn_preserves_pixels_and_moves_boxes():
    np.random.seed(0)
    samples = [RandomQuarterTurn(prob=1)(load_sample()) for _ in range(12)]
    assert len({results["img"].tobytes() for results in samples}) == 3
    for results in samples:
        assert results["img"].sum() == load_sample()["img"].sum()
        assert results["img_shape"] == results["img"].shape[:2]
        assert compute_pixel_iou(results["img"], results["gt_bboxes"].tensor) > 0.99


def test_random_rotate_upright_class_uses_right_angles():
    np.random.seed(0)
    rotate = RandomRotate(prob=1, upright_classes=["tank"])
    for label, is_upright in ((0, False), (1, True)):
        angles = np.array(
            [rotate(load_sample(label))["gt_bboxes"].tensor[0, 4] - BOX[4] for _ in range(9)]
        )
        assert (np.abs(np.sin(2 * angles)) < 1e-5).tolist() == [is_upright] * 9


def test_random_patch_around_object_contains_aligned_box():
    np.random.seed(0)
    patch = RandomPatch(112, zoom=(0.8, 2), turn_prob=1, object_prob=1)
    patches = [patch(load_sample()) for _ in range(12)]
    for results in patches:
        assert results["img_shape"] == results["img"].shape[:2] == (112, 112)
        assert compute_pixel_iou(results["img"], results["gt_bboxes"].tensor) > 0.96
        ys, xs = np.nonzero(results["img"][..., 0] > 157)
        center = results["gt_bboxes"].centers[0].tolist()
        assert (xs.mean() + 0.5, ys.mean() + 0.5) == pytest.approx(center, abs=0.2)
    lengths = [results["gt_bboxes"].widths.item() for results in patches]
    assert 40 <= min(lengths) < 55 and 80 < max(lengths) <= 100


def test_random_patch_at_random_position_stays_inside_and_drops_outside_boxes():
    np.random.seed(0)
    patches = [
        RandomPatch(48, (1, 1), turn_prob=0, object_prob=0)(load_sample()) for _ in range(20)
    ]
    assert all(results["img"].min() > 0 for results in patches)
    counts = {
        tuple(len(results[key]) for key in ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags"))
        for results in patches
    }
    assert counts == {(0, 0, 0), (1, 1, 1)}


@pytest.mark.parametrize("options", [dict(size=0), dict(size=9, zoom=(0, 1)), dict(size=9, zoom=2)])
def test_random_patch_invalid_arguments_raise(options):
    with pytest.raises(UserError, match="RandomPatch"):
        RandomPatch(**options)
