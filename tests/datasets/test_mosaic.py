"""PatchMosaic, ObjectSampler and the cache of LoadImage."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from s2anet.datasets import LoadImage, PatchMosaic
from s2anet.datasets.loaders.samplers import ObjectSampler
from s2anet.datasets.transforms.mosaic import Cell
from s2anet.errors import UserError
from s2anet.progress import set_run_progress
from tests.datasets.builders import build_dataset
from tests.support.scenes import compute_pixel_iou, write_scene

MOSAIC = dict(type="s2anet.PatchMosaic", size=192, min_patch=48, margin=16)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scene(root, "a", (400, 300), [((60, 250, 30, 14, 0.5), "car")])
    write_scene(root, "b", (300, 300), [((150, 150, 24, 24, 0), "tank")])
    write_scene(root, "c", (400, 400), [((200, 190, 290, 40, 1.0), "harbor")])
    return root


@pytest.fixture(autouse=True)
def reset_global_state():
    np.random.seed(0)
    yield
    set_run_progress(0)


def test_patch_mosaic_boxes_cover_pixels_and_long_object_is_scaled_to_fit(root):
    dataset, match_count, labels = build_dataset(root, MOSAIC), 0, set()
    for _ in range(12):
        item = dataset[0]
        assert item["img"].shape == (192, 192, 3)
        if item["gt_bboxes"].is_inside((192, 192), True, 1).all():
            match_count += compute_pixel_iou(item["img"], item["gt_bboxes"].tensor) > 0.93
        labels |= set(item["gt_bboxes_labels"][~item["gt_ignore_flags"]])
    assert match_count >= 9  # in the others, a random patch truncates the car
    assert labels == {0, 1, 2}


@pytest.mark.parametrize("seed", range(3))
def test_patch_mosaic_flip_matches_mmdet_random_flip(root, seed):
    items = []
    for transforms in [MOSAIC | dict(flip_prob=1)], [MOSAIC, dict(type="RandomFlip", prob=1.0)]:
        np.random.seed(seed)
        items.append(build_dataset(root, *transforms)[0])
    actual, expected = items
    assert (actual["img"] == expected["img"]).all()
    assert torch.equal(actual["gt_bboxes"].tensor, expected["gt_bboxes"].tensor)


def test_patch_mosaic_cells_partition_image(root):
    dataset = build_dataset(root)
    mosaic = PatchMosaic(200, min_patch=40)
    for _ in range(20):
        covered = np.zeros((200, 200), int)
        for _, cell in mosaic._sample_layout(
            dataset[0], lambda: (dataset[np.random.randint(3)], 0)
        ):
            covered[cell.y : cell.y + cell.height, cell.x : cell.x + cell.width] += 1
            assert min(cell.width, cell.height) >= 40
        assert (covered == 1).all()


def test_patch_mosaic_truncated_object_is_ignored(tmp_path):
    objects = [((150, 150, 10, 10, 0), "car"), ((150, 150, 280, 30, 0), "harbor")]
    write_scene(tmp_path, "a", (300, 300), objects)
    tile = build_dataset(tmp_path)[0]
    item = PatchMosaic(64, min_patch=64)(tile | {"draw_object": lambda: (tile, 0)})
    assert item["gt_ignore_flags"].tolist() == [False, True]


def test_patch_mosaic_upright_class_uses_right_angles(root):
    dataset = build_dataset(root, MOSAIC | dict(turn_prob=1, upright_classes=["tank"]))
    items = [dataset[0] for _ in range(5)]
    theta = np.concatenate([item["gt_bboxes"].numpy()[:, 4] for item in items])
    is_tank = np.concatenate([item["gt_bboxes_labels"] for item in items]) == 2
    assert is_tank.any() and np.abs(np.sin(2 * theta[is_tank])).max() < 1e-5
    assert len(np.unique(np.sin(2 * theta[~is_tank]).round(3))) > 6


def test_patch_mosaic_color_jitter_varies_by_patch_within_range(root):
    tile = build_dataset(root)[0]
    tile["img"] = np.full_like(tile["img"], 100)
    mosaic = PatchMosaic(192, min_patch=48, turn_prob=0, zoom=(1, 1), recolour=0.2)
    tile["gt_bboxes"].tensor[0, :2] = 150  # far from the tile's edge
    image = mosaic(tile | {"draw_object": lambda: (tile, 0)})["img"]
    colors = np.unique(image.reshape(-1, 3), axis=0)
    assert len(colors) > 5
    assert colors.min() >= 100 * np.exp(-0.25) - 6 and colors.max() <= 100 * np.exp(0.25) + 7


def test_patch_mosaic_after_until_has_one_patch(root):
    dataset = build_dataset(root, MOSAIC | dict(until=0.8))
    set_run_progress(0.9)
    assert {len(dataset[0]["gt_bboxes"]) for _ in range(9)} == {1}


@pytest.mark.parametrize(("progress", "angle_count"), [(0.7, 4), (0.9, 1)])
def test_patch_mosaic_after_turn_until_does_not_rotate_or_flip(tmp_path, progress, angle_count):
    write_scene(tmp_path, "a", (96, 96), [((48, 48, 30, 14, 0.5), "car")])
    dataset = build_dataset(tmp_path, MOSAIC | dict(turn_prob=0, flip_prob=0.5, turn_until=0.8))
    set_run_progress(progress)
    theta = np.concatenate([dataset[0]["gt_bboxes"].numpy()[:, 4] for _ in range(12)])
    angles = set((theta.astype(float) % np.pi).round(1))
    assert len(angles) == angle_count and 0.5 in angles


@pytest.mark.parametrize(("balance", "weights"), [(0, [4, 2, 1]), (1, [4, 2, 6])])
def test_object_sampler_weights_by_sqrt_count_and_balance(balance, weights):
    labels = [np.zeros(16, int), np.zeros(0, int), np.zeros(4, int), np.ones(1, int)]
    sampler = ObjectSampler(labels, [np.ones(len(ids)) for ids in labels], balance)
    samples = [sampler.sample_object() for _ in range(4000)]
    assert set(samples) == {(tile, k) for tile, ids in enumerate(labels) for k in range(len(ids))}
    counts = np.bincount([tile for tile, _ in samples])[[0, 2, 3]]
    np.testing.assert_allclose(counts / 4000, np.divide(weights, sum(weights)), atol=0.03)


@pytest.mark.parametrize(
    "options", [dict(size=50), dict(zoom=2), dict(margin=-1), dict(turn_until=85)]
)
def test_patch_mosaic_invalid_arguments_raise(options):
    with pytest.raises(UserError, match="PatchMosaic needs"):
        PatchMosaic(**dict(size=200) | options)


@pytest.mark.parametrize(("halvings", "harbor_length"), [(1, 145), (2, 72.5), (3, 72.5)])
def test_patch_mosaic_long_object_is_halved_until_below_longest(root, halvings, harbor_length):
    settings = dict(halvings=halvings, longest=(80, 120), zoom=(1, 1), turn_prob=0)
    mosaic, dataset = PatchMosaic(192, **settings), build_dataset(root)
    for index, length in (0, 30), (2, harbor_length):
        patch = mosaic._sample_patch(dataset[index], 0)
        image, boxes, _, is_ignored = mosaic._render_layout([(patch, Cell(0, 0, 192, 192))])
        assert boxes[0, 2] == pytest.approx(length, rel=1e-3) and not is_ignored[0]
        assert compute_pixel_iou(image, torch.from_numpy(boxes)) > 0.8


def test_patch_mosaic_object_too_small_after_halving_is_ignored(tmp_path):
    objects = [((150, 150, 200, 30, 0), "harbor"), ((150, 200, 30, 14, 0), "ship")]
    write_scene(tmp_path, "a", (300, 300), objects)
    tile = build_dataset(tmp_path)[0]
    mosaic = PatchMosaic(128, min_patch=128, zoom=(1, 1), halvings=2)
    assert mosaic(tile | {"draw_object": lambda: (tile, 0)})["gt_ignore_flags"].tolist() == [0, 1]


def test_load_image_cache_respects_limit_and_returns_copies(root, tmp_path):
    directory = shutil.copytree(root / "images", tmp_path / "images")
    load = LoadImage(cache_mb=0.5)
    files = [{"img_path": str(path)} for path in sorted(directory.iterdir())]
    first = load(dict(files[0]))["img"]
    expected, _ = first.copy(), load(dict(files[1]))
    first[:] = 0
    for file in files:
        Path(file["img_path"]).unlink()
    load(dict(files[0]))["img"][:] = 0
    assert (load(dict(files[0]))["img"] == expected).all()
    with pytest.raises(UserError, match="cannot read"):
        load(dict(files[1]))
