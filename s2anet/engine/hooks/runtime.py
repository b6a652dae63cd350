"""The hooks that `Runner` always registers. Configs do not list them.

`FIRST_HOOKS` run before every other hook and `LAST_HOOKS` after, each in the order listed.
"""

from typing import Any

from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner

from s2anet.engine.checkpoints.cards import build_model_card
from s2anet.engine.checkpoints.reading import finalize_checkpoint, get_stored_classes
from s2anet.engine.config.head_type import has_supported_head
from s2anet.engine.cost import describe_run_length
from s2anet.engine.device import is_static_step_enabled
from s2anet.engine.runner_state import unwrap_model
from s2anet.engine.seeding import seed_generators
from s2anet.engine.timed_loop import TimedTrainLoop
from s2anet.engine.work_dir import prepare_work_directory
from s2anet.layers.memory_format import make_filters_contiguous
from s2anet.models.cpu_optimization import optimize_for_cpu
from s2anet.ops.backend import get_backend
from s2anet.progress import set_run_progress
from s2anet.utils.distributed import synchronize_ranks


class ProgressHook(Hook):
    """A hook that logs the run's length, and updates `run_progress` after each step."""

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        runner.log_message(describe_run_length(runner))
        self._update_progress(runner, runner.iter)

    def after_train_iter(self, runner: Runner, **batch: Any) -> None:
        self._update_progress(runner, runner.iter + 1)

    def _update_progress(self, runner: Runner, step_count: int) -> None:
        loop = runner.train_loop
        is_timed = isinstance(loop, TimedTrainLoop)
        set_run_progress(loop.progress if is_timed else min(1, step_count / runner.max_iters))


class EpochSeedHook(Hook):
    """A hook that reseeds before each epoch, so that a resumed run draws the same numbers."""

    priority = "HIGHEST"

    def before_train_epoch(self, runner: Runner) -> None:
        seed_generators(runner.seed, runner.epoch, runner.rank)


class WorkDirHook(Hook):
    """A hook that prepares the work directory once everything is built and loaded."""

    priority = "HIGHEST"  # before another hook writes to the directory or reads from it

    def before_train(self, runner: Runner) -> None:
        prepare_work_directory(runner)
        runner.owns_work_dir = True


class DeviceSetupHook(Hook):
    """A hook that loads the kernels before the first step, and folds frozen norms on a CPU."""

    priority = "HIGHEST"

    def before_run(self, runner: Runner) -> None:
        device = next(runner.model.parameters()).device
        runner.logger.info(f"Ops on {device}: {get_backend(device).name}")

    def before_train(self, runner: Runner) -> None:
        # Folding saves memory and memory traffic, but on a GPU adds kernel launches to each step.
        # It must follow `before_run`, in which EMAHook copies the model.
        if (
            get_device() == "cpu"
            and not is_static_step_enabled(runner.cfg)
            and has_supported_head(runner.cfg)
            and "efficient_conv_bn_eval" not in runner.cfg
        ):
            optimize_for_cpu(unwrap_model(runner.model), "frozen_norms")


class RankBarrierHook(Hook):
    """A hook that waits until every rank has its tiles and kernels, with a long timeout."""

    priority = "LOWEST"

    def before_run(self, runner: Runner) -> None:
        synchronize_ranks()


class ResumeValidationHook(Hook):
    """A hook that repeats the validation that was due at the resumed checkpoint.

    mmengine saves before it validates, so the run may have stopped between the two.
    """

    priority = "LOWEST"

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        if isinstance(loop, EpochBasedTrainLoop):
            position, end = runner.epoch, runner.max_epochs
        else:
            position, end = runner.iter, runner.max_iters
        has_begun = position >= max(loop.val_begin, 1)
        is_due = has_begun and (position % loop.val_interval == 0 or position == end)
        if isinstance(loop, TimedTrainLoop):  # it reserves time for the last validation only
            is_due = is_due and position == end
        if runner._resume and is_due and runner.val_loop is not None:
            runner.val_loop.run()


class FinalizeCheckpointHook(Hook):
    """A hook that converts a checkpoint to s2anet's format, after other hooks have added to it."""

    priority = "LOWEST"

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(make_filters_contiguous(checkpoint))
        meta = checkpoint["meta"]
        if isinstance(runner._train_loop, TimedTrainLoop):
            meta["clock"] = runner._train_loop.get_clock_state()
        finalize_checkpoint(checkpoint, build_model_card(runner.cfg, get_stored_classes(meta)))


FIRST_HOOKS = ProgressHook, EpochSeedHook, WorkDirHook, DeviceSetupHook
LAST_HOOKS = RankBarrierHook, ResumeValidationHook, FinalizeCheckpointHook
