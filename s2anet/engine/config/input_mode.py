"""Configures how images reach the model: tiled at their native scale, or resized."""

from mmengine.config import Config

from s2anet.engine.checkpoints import cards
from s2anet.errors import UserError
from s2anet.structures.tiling_policy import UNLIMITED_SIDE, TilingPolicy

DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")


def set_tiling(cfg: Config, policy: TilingPolicy) -> None:
    """Write `policy` to `cfg.tiling` and to the `Resize` of each pipeline.

    Only changed values are written, so that a resumed run reports no spurious changes.
    """
    current = cards.get_tiling_policy(cfg)
    if changes := {k: v for k, v in policy.section.items() if v != getattr(current, k)}:
        section = {"max_whole": UNLIMITED_SIDE} if cfg.get("tiling") is None else cfg.tiling
        cfg.tiling = {**section, **changes}
    resize = {"type": "Resize", "scale": policy.resize, "keep_ratio": policy.keep_ratio}
    for pipeline in (*cards.iter_pipelines(cfg, DATALOADER_KEYS), cfg.get("tta_pipeline") or []):
        others = [transform for transform in pipeline if not cards.is_resize(transform)]
        load_count = sum("Load" in str(transform.get("type")) for transform in others)
        resizes = [resize] if policy.resize else []
        pipeline[:] = [*others[:load_count], *resizes, *others[load_count:]]


def enable_tta(cfg: Config) -> None:
    """Switch `cfg` to test-time augmentation, keeping the test pipeline's `Resize`."""
    if "tta_model" not in cfg or "tta_pipeline" not in cfg:
        raise UserError("--tta needs tta_model and tta_pipeline in the config")
    resize = cards.get_resize_transform(cfg)
    if resize and not any(map(cards.is_resize, cfg.tta_pipeline)):
        cfg.tta_pipeline.insert(1, resize)
    cfg.model = {**cfg.tta_model, "module": cfg.model}
    cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline


def describe_input_mode(cfg: Config) -> str:
    """Return a sentence that says how `cfg` tiles or resizes images."""
    policy = cards.get_tiling_policy(cfg)
    if policy.resize:
        return f"Images are resized to fit {' x '.join(map(str, policy.resize))}."
    if policy.max_whole >= UNLIMITED_SIDE:
        return "Images keep their scale, and are not cut into tiles."
    return f"Images keep their scale, in tiles of {policy.size} x {policy.size}."
