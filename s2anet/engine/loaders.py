"""Adapts mmengine's data loaders to the fixed-shape step and to the device."""

import math
import secrets
import socket
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.runner import Runner
from rich.filesize import decimal
from torch.utils.data import DataLoader

from s2anet.datasets.loaders.batches import collate_tensors
from s2anet.datasets.loaders.mosaic_loader import MosaicLoader, has_device_pipeline
from s2anet.datasets.loaders.samplers import SameShapeBatchSampler
from s2anet.datasets.loaders.tile_store import TileStore
from s2anet.datasets.scene_dataset import SceneDataset
from s2anet.engine.checkpoints.cards import get_tiling_policy
from s2anet.engine.config.lr_scaling import AUTO_BATCH_SIZE, choose_batch_size
from s2anet.engine.device import is_static_step_enabled
from s2anet.engine.runner_state import unwrap_dataset, unwrap_model
from s2anet.engine.seeding import derive_seed
from s2anet.engine.step.obstacles import find_batch_obstacle
from s2anet.errors import UserError
from s2anet.utils.distributed import broadcast_from_rank_zero, synchronize_ranks
from s2anet.utils.limits import MB

GPU_POOL_FRACTION = 0.35  # of the free memory
CPU_POOL_BYTES = 2000 * MB


def build_train_loader(runner: Runner, loader_cfg: Any) -> Any:
    """Build the training loader of `runner` from `loader_cfg`, a config or a `DataLoader`.

    Resolves `batch_size="auto"` in place. With the fixed-shape step, the loader yields
    `TensorBatch`es, or `runner.batch_obstacle` is set to the reason why it cannot.
    """
    if isinstance(loader_cfg, dict) and loader_cfg.get("batch_size") == AUTO_BATCH_SIZE:
        # Only the fixed-shape step can split a batch that exceeds the GPU's memory.
        size = choose_batch_size(runner.cfg, bool(runner.step_hook) and get_device() == "cuda")
        loader_cfg["batch_size"] = runner.cfg.train_dataloader["batch_size"] = size
    diff_rank_seed = runner._randomness_cfg.get("diff_rank_seed", False)
    loader = runner.build_dataloader(loader_cfg, seed=runner.seed, diff_rank_seed=diff_rank_seed)
    dataset = unwrap_dataset(loader)
    if isinstance(dataset, SceneDataset) and (dataset.mosaic or runner.step_hook):
        _open_tile_store(dataset)
    if not runner.step_hook:
        return loader
    runner.batch_obstacle = find_batch_obstacle(runner)
    if getattr(loader.collate_fn, "func", loader.collate_fn) is not pseudo_collate:
        runner.batch_obstacle = "train_dataloader has its own collate_fn"
    return loader if runner.batch_obstacle else _build_tensor_loader(runner, loader)


def batch_validation_tiles(loader: DataLoader[Any], cfg: Config) -> DataLoader[Any]:
    """Return a loader that batches the consecutive tiles of equal shape in `loader`.

    Applies to a validation loader with batch size 1, if `cfg` enables the fixed-shape step.
    Any other loader is returned unchanged.
    """
    dataset = loader.dataset
    if not (isinstance(dataset, SceneDataset) and dataset.role == "val"):
        return loader
    if loader.batch_size != 1 or not is_static_step_enabled(cfg):
        return loader
    resized_pixels = math.prod(get_tiling_policy(cfg).resize or [0])
    return DataLoader(
        dataset,
        batch_sampler=SameShapeBatchSampler(loader.sampler, dataset.image_shapes, resized_pixels),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        persistent_workers=loader.persistent_workers,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _open_tile_store(dataset: SceneDataset) -> None:
    """Attach a tile store that the ranks of this node share. All ranks must call this.

    The file is unlinked once they have opened it, so its space is freed however the run ends.
    """
    token = broadcast_from_rank_zero(secrets.token_hex(8))
    path = Path(tempfile.gettempdir(), f"s2anet-{token}-{socket.gethostname()}.tiles")
    try:
        with suppress(OSError):  # without a store, a tile is decoded on each access
            dataset.tile_store = TileStore(path, dataset.image_shapes)
        synchronize_ranks()
    finally:
        path.unlink(missing_ok=True)


def _build_tensor_loader(runner: Runner, loader: DataLoader[Any]) -> Any:
    """Return a loader of `TensorBatch`es, with mosaics on the device if the pipeline allows it."""
    model, pool_mb = unwrap_model(runner.model), runner.cfg.get("device_pool_mb")
    device, divisor = next(model.parameters()).device, model.data_preprocessor.pad_size_divisor
    if not (pool_mb is None or (isinstance(pool_mb, int | float) and pool_mb >= 0)):
        raise UserError(f"device_pool_mb must be a number of at least 0, got {pool_mb!r}")
    dataset: Any = loader.dataset
    loader.collate_fn = partial(collate_tensors, pad_size_divisor=divisor)
    loader.pin_memory = device.type == "cuda"
    if pool_mb == 0 or not loader.batch_size or not has_device_pipeline(dataset):
        if pool_mb != 0 and getattr(dataset, "mosaic", None):
            runner.log_message("PatchMosaic runs in the workers, as the pipeline has other steps.")
        return loader
    pool_bytes = CPU_POOL_BYTES if pool_mb is None else pool_mb * MB
    if pool_mb is None and device.type == "cuda":
        pool_bytes = GPU_POOL_FRACTION * torch.cuda.mem_get_info(device)[0]
    seed = derive_seed(runner.seed, runner.rank)
    mosaic_loader = MosaicLoader(loader, divisor, pool_bytes, device, seed)
    pool = mosaic_loader.pool
    source = "tiles that are refreshed during training" if pool.is_streaming else "all tiles"
    size = decimal(len(pool.pixels))
    runner.log_message(f"Mosaics are built on {device}, from {source} ({size}).")
    return mosaic_loader
