"""Saving, loading and resuming of the runner's checkpoints."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner
from torch import nn

from s2anet.engine.checkpoints import weights
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config import changes
from s2anet.engine.config.head_type import has_supported_head
from s2anet.engine.timed_loop import TimedTrainLoop
from s2anet.errors import UserError
from s2anet.utils.console import format_name_list
from s2anet.utils.filesystem import stage_directory

# The entries of a parameter group that must stay consistent with the loaded optimizer state.
STATE_DEPENDENT_KEYS = ("params", "fused", "capturable")


@contextmanager
def stage_checkpoint(out_dir: str, filename: str) -> Iterator[str]:
    """Yield a directory to write `filename` in, so that it appears in `out_dir` atomically."""
    if "://" in str(out_dir):  # writes to an object store are already atomic
        yield out_dir
        return
    with stage_directory(Path(out_dir)) as staging_directory:
        yield str(staging_directory)
        with (staging_directory / filename).open("rb+") as file:
            os.fsync(file.fileno())  # or a power failure could keep the name and lose the data


def load_model_weights(runner: Runner, checkpoint: Checkpoint) -> None:
    """Load `checkpoint` into `runner.model`, and call the `after_load_checkpoint` hooks."""
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    if checkpoint.layout:  # hooks such as EMAHook read the weights, and need s2anet's key names
        _load_state_dict(runner, model, checkpoint)
        runner.call_hook("after_load_checkpoint", checkpoint={"state_dict": model.state_dict()})
    else:
        runner.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        _load_state_dict(runner, model, checkpoint)


def _load_state_dict(runner: Runner, model: nn.Module, checkpoint: Checkpoint) -> None:
    is_new_training = isinstance(runner._train_loop, BaseLoop) and not runner._resume
    if is_new_training and not has_supported_head(runner.cfg):
        runner.log_message(weights.load_matching_weights(model, checkpoint))
    elif runner.cfg.get("finetune"):
        runner.log_message(weights.load_weights_for_classes(model, checkpoint, runner.cfg.classes))
    elif is_new_training:
        weights.load_weights_for_training(model, checkpoint)
    else:
        weights.load_weights(model, checkpoint)


def check_resumable(runner: Runner, checkpoint: Checkpoint) -> None:
    """Raise `UserError` if the parameter groups of `checkpoint` and `runner` differ in size.

    The optimizer state is matched to the parameters by their order in the groups.
    """
    if "param_groups" in (optimizer_state := checkpoint.content["optimizer"]):
        sizes = [len(group["params"]) for group in runner.optim_wrapper.optimizer.param_groups]
        if sizes != [len(group["params"]) for group in optimizer_state["param_groups"]]:
            raise UserError(
                f"cannot resume from {runner._load_from}: the model's layers or "
                "optim_wrapper.paramwise_cfg have changed. Resume with the config in its "
                "directory, or set load_from to start from its weights."
            )


def resume_run(runner: Runner, checkpoint: Checkpoint, restore: Callable[..., None]) -> None:
    """Resume `runner` from `checkpoint`, and log the settings that the config changes.

    The current config applies, where mmengine would restore the stored settings.

    Args:
        restore: mmengine's `Runner.resume`, bound to the runner and the checkpoint's path.
    """
    meta = checkpoint.content["meta"]
    changed = changes.describe_changed_settings(runner.cfg, meta)
    if runner._randomness_cfg.get("seed") is not None:
        meta.pop("seed", None)
    runtime_info = checkpoint.content.get("message_hub", {}).get("runtime_info", {})
    clock, loop = meta.get("clock"), runner.train_loop
    is_timed = isinstance(loop, TimedTrainLoop)
    has_new_length = runtime_info.get("max_iters") != runner.max_iters
    has_new_rate = any(key.startswith(changes.LEARNING_RATE_FIELDS) for key in changed)
    if clock or is_timed or has_new_length or has_new_rate:
        _resume_with_new_schedule(runner, clock, restore)
    else:
        restore()
    training_changes = [
        text for key, text in changed.items() if not key.startswith(changes.VALIDATION_KEY_PREFIXES)
    ]
    is_finished = loop.progress >= 1 if is_timed else runner.iter >= runner.max_iters
    if training_changes and is_finished:
        raise UserError(
            f"{checkpoint.path} has no steps left in which to change "
            f"{format_name_list(training_changes, 3)}. Request a longer run, or set load_from to "
            "start a new one from its weights."
        )
    if changed:
        summary = format_name_list(changed.values(), 8)
        runner.log_message(f"This changes the resumed run's {summary}.")


def _resume_with_new_schedule(
    runner: Runner, clock: Mapping[str, float] | None, restore: Callable[..., None]
) -> None:
    """Replay the config's schedule, because the stored one may have ended at a rate of zero."""
    loop = runner.train_loop
    configured_groups = [
        {key: value for key, value in group.items() if key not in STATE_DEPENDENT_KEYS}
        for group in runner.optim_wrapper.param_groups
    ]
    restore(resume_param_scheduler=False)
    for group, settings in zip(runner.optim_wrapper.param_groups, configured_groups, strict=True):
        group.update(settings)
    if isinstance(loop, TimedTrainLoop):  # `ScheduleHook` advances its schedulers
        loop.resume(clock)
        return
    if isinstance(loop, EpochBasedTrainLoop):  # the number of steps per epoch may have changed
        loop._iter = runner.epoch * len(runner.train_dataloader)
    for scheduler in runner.param_schedulers or ():
        for _ in range(runner.epoch if scheduler.by_epoch else runner.iter):
            scheduler.step()
