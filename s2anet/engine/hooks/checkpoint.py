"""The checkpoint hook, which keeps a complete checkpoint in the work directory at all times."""

import math
import shutil
from pathlib import Path
from typing import Any

from mmengine import hooks
from mmengine.dist import master_only
from mmengine.runner import Runner

from s2anet.compat.checkpoint_loaders import load_checkpoint_file
from s2anet.engine.checkpoints.locations import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME
from s2anet.registry import HOOKS
from s2anet.utils.filesystem import stage_directory

DEFAULT_METRIC = "dota/mAP"


@HOOKS.register_module()
class CheckpointHook(hooks.CheckpointHook):
    """mmengine's checkpoint hook, which also writes last.pth and best.pth.

    Args:
        best_of: the validation metric that selects best.pth, which holds no optimizer state.
        max_keep_ckpts: how many numbered checkpoints to keep, or -1 for all. An old one is deleted
            only after the new one is complete.
        **options: the other arguments of mmengine's hook.
    """

    def __init__(
        self, best_of: str | None = DEFAULT_METRIC, max_keep_ckpts: int = -1, **options: Any
    ):
        super().__init__(**options)
        self.best_of = best_of
        self._max_checkpoints = max_keep_ckpts  # mmengine's hook would delete before it saves
        self._best_score = -math.inf

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        best_path = Path(self.out_dir, BEST_CHECKPOINT_NAME)
        if runner.iter > 0 and best_path.exists():
            meta = load_checkpoint_file(str(best_path), "cpu")["meta"]
            self._best_score = meta.get("score", -math.inf)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if self.save_best:
            super().after_val_epoch(runner, metrics)
        name = str(self.best_of)
        if name == DEFAULT_METRIC and name not in metrics:  # the metric has another prefix
            name = next((key for key in metrics if key.endswith("/mAP")), name)
        if self.out_dir and (score := metrics.get(name, -math.inf)) > self._best_score:
            self._best_score = score
            meta = {"epoch": runner.epoch, "iter": runner.iter, "score": score}
            weights_only = {"save_optimizer": False, "save_param_scheduler": False}
            runner.save_checkpoint(self.out_dir, BEST_CHECKPOINT_NAME, meta=meta, **weights_only)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, Any]) -> None:
        super()._save_checkpoint_with_step(runner, step, meta)
        self._rotate_checkpoints(Path(self.last_ckpt), step)

    @master_only
    def _rotate_checkpoints(self, latest: Path, step: int) -> None:
        """Link last.pth to `latest`, and delete the surplus checkpoints from before `step`."""
        with stage_directory(latest.parent) as staging_directory:
            try:
                (staging_directory / LAST_CHECKPOINT_NAME).hardlink_to(latest)
            except OSError:  # some file systems have no hard links
                shutil.copyfile(latest, staging_directory / LAST_CHECKPOINT_NAME)
        if self._max_checkpoints > 0:
            names = {path.name for path in latest.parent.iterdir()}
            older = [name for n in range(step) if (name := self.filename_tmpl.format(n)) in names]
            for name in older[::-1][self._max_checkpoints - 1 :]:
                (latest.parent / name).unlink()
