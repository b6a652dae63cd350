"""After every transform, a target's heading points at the red half of its object."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from s2anet.datasets.loaders.mosaic_loader import MosaicLoader
from s2anet.errors import UserError
from tests.datasets.builders import build_dataset
from tests.support.arrows import is_red_ahead, write_split

TRANSFORMS = {
    "tiling": [],
    **{
        f"{direction} flip": [{"type": "RandomFlip", "prob": 1.0, "direction": direction}]
        for direction in ("horizontal", "vertical", "diagonal")
    },
    "rotation": [{"type": "s2anet.RandomRotate", "prob": 1}],
    "quarter turn": [{"type": "s2anet.RandomQuarterTurn", "prob": 1}],
    "patch": [{"type": "s2anet.RandomPatch", "size": 96}],
    "patch mosaic": [{"type": "s2anet.PatchMosaic", "size": 160, "min_patch": 64}],
    "flipped mosaic": [{"type": "s2anet.PatchMosaic", "size": 160, "flip_prob": 1}],
    "stretch": [{"type": "Resize", "scale": (150, 100), "keep_ratio": False}],
    "crop": [{"type": "RandomCrop", "crop_size": (80, 80)}],
    "affine": [{"type": "RandomAffine", "max_rotate_degree": 170, "scaling_ratio_range": (1, 1.2)}],
    "mosaic": [{"type": "Mosaic", "img_scale": (112, 112)}],
}


def build_heading_dataset(root, transforms=(), heading=("ship", "plane"), size=112):
    tiling = {"size": size, "overlap": 32, "max_whole": 0}
    return build_dataset(root, *transforms, tiling=tiling, heading=heading)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("arrows")
    write_split(root / "train", [(240, 192)] * 3, seed=0)
    return root


@pytest.mark.parametrize("name", TRANSFORMS)
def test_heading_after_transform_matches_pixels(root, name):
    np.random.seed(0)
    assert_headings_point_at_red(
        (x["img"], x["gt_bboxes"]) for x in build_heading_dataset(root, TRANSFORMS[name])
    )


def test_heading_in_device_mosaic_matches_pixels(root):
    np.random.seed(0)
    dataset = build_heading_dataset(
        root, [{"type": "s2anet.PatchMosaic", "size": 256, "flip_prob": 0.5}]
    )
    batch = next(iter(MosaicLoader(DataLoader(dataset, 8), 32, 1e9, torch.device("cpu"), seed=0)))
    images = [image.permute(1, 2, 0).numpy() for image in batch["inputs"]]
    boxes = [sample.gt_instances.bboxes for sample in batch["data_samples"]]
    assert_headings_point_at_red(zip(images, boxes, strict=True))


def assert_headings_point_at_red(samples):
    heading_count = 0
    for image, box_type in samples:
        boxes = box_type.numpy()
        for x, y, w, h, theta, heading in boxes[~np.isnan(boxes[:, 5])]:
            assert abs(np.sin(2 * (heading - theta))) < 1e-4
            length = w if abs(np.cos(heading - theta)) > 0.5 else h
            assert is_red_ahead(image, x, y, heading, length / 4)
            heading_count += 1
    assert heading_count >= 10


def test_heading_of_truncated_object_or_frontless_class_is_nan(root):
    cases = set()
    for sample in build_heading_dataset(root, size=130):
        boxes = sample["gt_bboxes"].numpy()
        for box, label in zip(boxes, sample["gt_bboxes_labels"], strict=True):
            name = sample["classes"][label]
            visible_fraction = (
                box[2] * box[3] / {"ship": 544, "plane": 704, "tennis-court": 520}[name]
            )
            is_near_edge = min(*box[:2], *(130 - box[:2])) < 24
            if name == "tennis-court" or visible_fraction < 0.97:
                assert np.isnan(box[5])
                cases.add("court" if name == "tennis-court" else "truncated")
            elif not is_near_edge:
                assert not np.isnan(box[5])
    assert cases == {"court", "truncated"}


def test_heading_option_does_not_change_boxes(root):
    samples = []
    for heading in (None, ["ship"]):
        np.random.seed(0)
        samples.append(
            build_heading_dataset(
                root, TRANSFORMS["patch mosaic"] + TRANSFORMS["vertical flip"], heading
            )[0]
        )
    expected, actual = (sample["gt_bboxes"].numpy() for sample in samples)
    np.testing.assert_allclose(actual[:, :5], expected, atol=1e-5)


def test_heading_without_front_labels_raises(tmp_path):
    write_split(tmp_path / "train", [(96, 96)] * 4, seed=0)
    for path in tmp_path.glob("train/labelTxt/*"):
        path.write_text(path.read_text().replace("ship 0", "ship 1"))
    with pytest.raises(UserError, match="no untruncated 'ship' has a label that defines its front"):
        build_heading_dataset(tmp_path)
