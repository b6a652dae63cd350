"""MosaicLoader, MosaicPlanner, TilePool and TileStore."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from s2anet.datasets.loaders.mosaic_loader import MosaicLoader
from s2anet.datasets.loaders.mosaic_planner import RANDOM_PATCH_FRACTION
from s2anet.datasets.loaders.tile_pool import TilePool
from s2anet.datasets.loaders.tile_store import TileStore
from s2anet.progress import set_run_progress
from tests.datasets.builders import build_dataset
from tests.support.devices import DEVICES
from tests.support.scenes import compute_pixel_iou, write_scene

MOSAIC = dict(type="s2anet.PatchMosaic", size=250, min_patch=60, flip_prob=0.5)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A dataset with tiles of three sizes."""
    root = tmp_path_factory.mktemp("scenes")
    write_scene(root, "a", (400, 300), [((60, 250, 30, 14, 0.5), "car")])
    write_scene(root, "b", (300, 300), [((150, 150, 24, 24, 0), "tank")])
    write_scene(root, "c", (400, 400), [((200, 190, 200, 40, 1.0), "harbor")])
    return root


@pytest.fixture(autouse=True)
def reset_global_state():
    np.random.seed(0)
    yield
    set_run_progress(0)


def load_samples(dataset, batch_count=3, pool_bytes=1e9, device="cpu"):
    base_loader = DataLoader(dataset, 4, sampler=range(4 * batch_count))
    loader = MosaicLoader(base_loader, 32, pool_bytes, torch.device(device), seed=0)
    pairs = (zip(batch["inputs"], batch["data_samples"], strict=True) for batch in loader)
    return [(image.permute(1, 2, 0).numpy(), sample) for group in pairs for image, sample in group]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pool_bytes", [1e9, 1e6], ids=["resident", "streaming"])
def test_mosaic_loader_boxes_cover_their_pixels(root, monkeypatch, device, pool_bytes):
    # A random patch may truncate an object.
    monkeypatch.setattr("s2anet.datasets.loaders.mosaic_planner.RANDOM_PATCH_FRACTION", 0)
    monkeypatch.setattr("s2anet.datasets.loaders.tile_pool.MIN_SAMPLES_PER_ENTRY", 0)
    samples = load_samples(build_dataset(root, MOSAIC), 12, pool_bytes, device)
    for image, sample in samples:
        assert image.shape == (250, 250, 3) and not sample.ignored_instances
        assert compute_pixel_iou(image.copy(), sample.gt_instances.bboxes.tensor) > 0.9
    assert len({label for _, x in samples for label in x.gt_instances.labels.tolist()}) > 1


def test_mosaic_loader_long_object_keeps_scale_in_cell_block(root):
    dataset = build_dataset(root, MOSAIC | dict(zoom=(1, 1), turn_prob=0))
    samples, names = load_samples(dataset), dataset.metainfo["classes"]
    harbors = [x.gt_instances[x.gt_instances.labels == names.index("harbor")] for _, x in samples]
    lengths = torch.cat([instances.bboxes.widths for instances in harbors])
    assert len(lengths) > 2 and lengths.median() > 0.7 * 200  # a cell has 63 pixels


def test_mosaic_loader_late_in_run_yields_one_unrotated_patch(root):
    set_run_progress(0.9)
    samples = load_samples(build_dataset(root, MOSAIC | dict(until=0.8, turn_until=0.8)))
    angles = [x.gt_instances.bboxes.tensor[:, 4].tolist() for _, x in samples]
    assert max(map(len, angles)) == 1
    assert {round(angle % math.pi, 1) for group in angles for angle in group} <= {0.5, 1, 1.6}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_bytes", [1e9, 3000], ids=["resident", "streaming"])
def test_tile_pool_preserves_pixels_and_tile_probabilities(device, max_bytes):
    rng = np.random.RandomState(0)
    shapes = rng.randint(4, 16, (20, 2))  # about five tiles fit in a half
    weights = rng.dirichlet(np.ones(20))

    def sample_tiles(count, rng):
        return rng.choice(20, count, p=weights), np.zeros(count, bool)

    def load_tile(index):
        return np.full((*shapes[index], 3), index + 1, np.uint8)

    pool = TilePool(load_tile, shapes, sample_tiles, max_bytes, torch.device(device), seed=0)
    assert pool.is_streaming == (max_bytes < 1e9) and len(pool.pixels) <= max_bytes
    counts, previous = np.zeros(20), None
    for _ in range(600):
        while (shard := pool.select_shard(1000)) is previous and pool.is_streaming:
            pass
        pool.refill_after(previous := shard)
        tiles, pixels = shard.sample_tiles(50, rng)[0], pool.pixels.cpu().numpy()
        for tile in set(tiles):
            start = shard.offsets[tile]
            assert (pixels[start : start + 3 * shapes[tile].prod()] == tile + 1).all()
        counts += np.bincount(tiles, minlength=20)
    np.testing.assert_allclose(counts / counts.sum(), weights, atol=0.015)


def test_mosaic_planner_samples_object_tiles_by_weight_and_random_tiles_uniformly(root):
    dataset = build_dataset(root, MOSAIC)
    planner = MosaicLoader(DataLoader(dataset), 32, 1e9, torch.device("cpu"), seed=0).planner
    tiles, is_random = planner.sample_tiles(20_000, np.random.RandomState(0))
    expected = np.bincount([dataset.object_sampler.sample_object()[0] for _ in range(5000)]) / 5000
    assert is_random.mean() == pytest.approx(RANDOM_PATCH_FRACTION, abs=0.01)
    np.testing.assert_allclose(np.bincount(tiles[is_random]) / is_random.sum(), 1 / 3, atol=0.02)
    np.testing.assert_allclose(
        np.bincount(tiles[~is_random]) / (~is_random).sum(), expected, atol=0.02
    )


def test_tile_store_shares_tiles_decoded_by_workers(root, tmp_path):
    dataset = build_dataset(root)
    expected = [dataset[index]["img"] for index in range(3)]
    dataset.tile_store = TileStore(tmp_path / "store", dataset.image_shapes)
    other_rank = TileStore(tmp_path / "store", dataset.image_shapes)
    (tmp_path / "store").unlink()
    assert list(DataLoader(dataset, num_workers=1, collate_fn=len)) == [1] * 3
    for index, image in enumerate(expected):
        dataset[index]["img"][:] = 0  # modifies only a copy
        assert (other_rank.read_tile(index, decode=None) == image).all()
    assert pickle.loads(pickle.dumps(other_rank)) is None


def test_tile_store_full_disk_decodes_again(tmp_path, monkeypatch):
    store, image = TileStore(tmp_path / "store", np.array([[2, 3]])), np.ones((2, 3, 3), np.uint8)
    monkeypatch.setattr("os.pwrite", lambda descriptor, content, offset: 5)
    for value in 1, 2:
        assert (store.read_tile(0, (image * value).copy) == value).all()
