"""Finds and reads the checkpoint that a run resumes or starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from s2anet.engine.checkpoints import locations
from s2anet.engine.checkpoints.reading import Checkpoint, get_optimizer_type
from s2anet.engine.config.head_type import has_supported_head
from s2anet.engine.config.loading import reapply_options
from s2anet.engine.config.merging import check_lineage_applies, merge_checkpoint
from s2anet.engine.config.translation import get_source_config
from s2anet.errors import UserError
from s2anet.utils.console import print_message


def get_default_work_dir(cfg: Config) -> str:
    """Return `work_dirs/NAME`, where NAME is the stem of the file of `cfg`."""
    return str(Path("work_dirs", Path(cfg.filename or "run").stem))


def load_initial_checkpoint(cfg: Config, options: Mapping[str, Any]) -> Checkpoint | None:
    """Read the checkpoint that `cfg` resumes or loads, if any, and merge it into `cfg`.

    The `model.*` keys of `options` take precedence over the checkpoint.
    """
    cfg.setdefault("work_dir", get_default_work_dir(cfg))
    if cfg.get("resume") == "auto" or (cfg.get("resume") and not cfg.get("load_from")):
        _resolve_auto_resume(cfg)
    if not cfg.get("load_from"):
        check_lineage_applies(options, None)
        if cfg.get("finetune"):
            raise UserError("finetune needs a checkpoint in load_from")
        return None
    if archived := locations.find_archived_checkpoint(Path(cfg.load_from)):
        raise UserError(f"{cfg.load_from} was archived with its run; it is now {archived}")
    is_supported = has_supported_head(cfg)
    checkpoint = Checkpoint(cfg.load_from, cfg.get("lineage"), is_supported, get_source_config(cfg))
    if cfg.get("resume"):  # --lineage is accepted, as the run's first command may have needed it
        cfg.finetune = False
        _check_resumable(cfg, checkpoint)
    else:
        check_lineage_applies(options, checkpoint)
    if is_supported:
        merge_checkpoint(cfg, checkpoint, training=True)
        reapply_options(cfg, {k: v for k, v in options.items() if k.startswith("model.")})
    return checkpoint


def _resolve_auto_resume(cfg: Config) -> None:
    last = locations.find_last_checkpoint(Path(cfg.work_dir))
    cfg.resume, cfg.load_from = last is not None, str(last) if last else cfg.get("load_from")
    if last is None:
        print_message(f"Nothing to resume in {cfg.work_dir}, so this run starts at the beginning.")
        if (path := Path(cfg.work_dir, locations.LAST_CHECKPOINT_NAME)).exists():
            print_message(f"Its newest run took no step. For the prior run, pass --resume {path}")


def _check_resumable(cfg: Config, checkpoint: Checkpoint) -> None:
    if checkpoint.layout or "optimizer" not in checkpoint.content:
        raise UserError(
            f"cannot resume from {cfg.load_from}: it is a third-party checkpoint, or has no "
            "optimizer state. To start from its weights, set load_from."
        )
    if checkpoint.optimizer_type not in (None, get_optimizer_type(cfg)):
        raise UserError(
            f"cannot resume from {cfg.load_from}: it was trained with {checkpoint.optimizer_type}, "
            f"and the config has {get_optimizer_type(cfg)}. Resume with the config in its "
            "directory, or set load_from to start from its weights."
        )
