"""The training loop for a time budget."""

import math
import time
from collections.abc import Generator, Mapping
from itertools import islice
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.runner import EpochBasedTrainLoop
from torch import nn

from s2anet.engine.runner_state import list_optim_wrappers, set_sampler_epoch
from s2anet.engine.step.hook import get_setup_seconds
from s2anet.errors import UserError
from s2anet.utils.console import format_duration
from s2anet.utils.distributed import broadcast_from_rank_zero

# Fractions of the run's time.
MAX_PROBE_FRACTION = 0.02
MAX_SAVE_FRACTION = 0.05
MAX_VAL_FRACTION = 0.1
MIN_TRAIN_FRACTION = 0.1
# A probe times a few validation batches: early, in case validation is very slow, and again once
# the model produces detections.
PROBE_PROGRESS = 0.02, 0.7
PROBE_BATCHES = 8
METRIC_OVERHEAD = 1.15  # computing the metric follows the last batch, so a probe cannot time it
MAX_STEPS_PER_BROADCAST = 32


class TimedTrainLoop(EpochBasedTrainLoop):
    """A loop that ends, saved and validated, `max_minutes` after `runner.start_time`.

    Each epoch is an equal fraction of the training time, and the data stream continues across
    epochs. So a setting that is counted in epochs keeps its relative position in the run. Every
    decision uses rank 0's clock.

    Attributes:
        progress: the completed fraction of the schedule, from 0 to 1.
        planned_steps: the length of the config's schedule, which is stretched to `max_minutes`.
        total_probe_seconds: the time of the validation probes so far.
    """

    _epoch: int
    _iter: int
    _max_iters: int  # an estimate until the last step

    def __init__(self, runner: Any, dataloader: Any, max_minutes: float, **options: Any) -> None:
        if not isinstance(max_minutes, int | float) or not 0 < max_minutes < math.inf:
            raise UserError(f"train_cfg.max_minutes must be a number above 0, got {max_minutes!r}")
        super().__init__(runner, dataloader, **{"max_epochs": 1, **options})
        self.max_minutes = max_minutes
        self.planned_steps = self._max_iters
        self.progress = 0.0
        self._resumed_seconds = 0.0  # elapsed in the run that this one resumes
        self._save_seconds = self._val_seconds = 0.0  # of one save, and of one validation
        self._total_save_seconds = self._total_val_seconds = 0.0
        self._pending_probes = list(PROBE_PROGRESS)
        self.total_probe_seconds = 0.0

    def get_clock_state(self) -> dict[str, float]:
        """Return the state that a checkpoint stores as `meta["clock"]`."""
        seconds = self.get_elapsed_seconds()
        return {"minutes": self.max_minutes, "seconds": seconds, "progress": self.progress}

    def resume(self, state: Mapping[str, float] | None) -> None:
        """Restore `state` from `get_clock_state`. It is None if the resumed run was not timed."""
        if state:
            self._resumed_seconds = state["seconds"]
            self.progress = min(1, state["progress"] * (state["minutes"] / self.max_minutes))
        else:
            self.progress = min(1, self._epoch / self._max_epochs)
            self._resumed_seconds = self.progress * 60 * self.max_minutes
        self._epoch = self._count_completed_epochs()

    def get_elapsed_seconds(self) -> float:
        """Return the time used so far, on this rank's clock."""
        return self._resumed_seconds + time.monotonic() - self.runner.start_time

    def get_remaining_train_seconds(self) -> float:
        """Return the time that remains for training steps."""
        return max(0, self._get_deadline() - self._last_step_time)

    def run(self) -> nn.Module:
        for wrapper in list_optim_wrappers(self.runner.optim_wrapper):
            wrapper.initialize_count_status(self.runner.model, self._iter, -1)  # no known last step
        self.runner.call_hook("before_train")
        self._train_start_time = self._last_step_time = self._broadcast_time()
        self._first_step, self._last_val_epoch = self._iter, self._epoch
        self._next_broadcast_step, self._step_seconds, self._setup_seconds = 0, 0.0, 0.0
        self._min_train_seconds = MIN_TRAIN_FRACTION * 60 * self.max_minutes * (1 - self.progress)
        self._batches = self._iter_batches()
        while self.progress < 1 and not self.stop_training:
            self.run_epoch()
            self._decide_current_val_interval()
            self._validate_if_due()
        self._batches.close()
        self.runner.call_hook("after_train")
        return self.runner.model

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        for index, batch in self._batches:
            self.run_iter(index, batch)
            if self._pending_probes and self._pending_probes[0] <= self.progress < 1:
                self._probe_validation()
            save_seconds = self._total_save_seconds + self._save_seconds
            can_save = self._is_within_budget(save_seconds, MAX_SAVE_FRACTION)
            if self.progress == 1 or (self._count_completed_epochs() > self._epoch and can_save):
                break
        self._epoch = self._count_completed_epochs() - 1  # merges epochs that are too short to save
        start_time = self._broadcast_time()
        self.runner.call_hook("after_train_epoch")
        self._save_seconds = self._broadcast_time() - start_time
        self._total_save_seconds += self._save_seconds
        self._epoch += 1

    def run_iter(self, idx: int, data_batch: Any) -> None:
        runner = self.runner
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        outputs = runner.model.train_step(data_batch, optim_wrapper=runner.optim_wrapper)
        self._update_progress()
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1

    def _iter_batches(self) -> Generator[tuple[int, Any], None, None]:
        while True:
            set_sampler_epoch(self.dataloader, self._iter)
            yield from enumerate(self.dataloader)

    def _update_progress(self) -> None:
        """Spread the remaining schedule over the remaining time."""
        step_count = self._iter + 1
        now, deadline = self._estimate_time(step_count), self._get_deadline()
        if now >= deadline:
            self.progress, self._max_iters = 1, step_count
        else:
            previous = self._last_step_time
            self.progress += (1 - self.progress) * (now - previous) / (deadline - previous)
            train_seconds = max(now - self._train_start_time, 1e-3)
            self._step_seconds = train_seconds / (step_count - self._first_step)
            self._max_iters = step_count + math.ceil((deadline - now) / self._step_seconds)
        self._last_step_time = now

    def _estimate_time(self, step_count: int) -> float:
        """Return rank 0's time after `step_count` steps, extrapolated between broadcasts."""
        extrapolated = self._last_step_time + self._step_seconds
        if step_count < self._next_broadcast_step and extrapolated < self._get_deadline():
            return extrapolated
        if get_world_size() > 1:
            interval = min(step_count - self._first_step, MAX_STEPS_PER_BROADCAST)
            self._next_broadcast_step = step_count + interval
        local_times = self.get_elapsed_seconds(), get_setup_seconds(self.runner)
        now, setup_seconds = broadcast_from_rank_zero(local_times)
        # Graph capture and compilation must not consume the schedule's warm-up.
        self._train_start_time += setup_seconds - self._setup_seconds
        self._last_step_time += setup_seconds - self._setup_seconds
        self._setup_seconds = setup_seconds
        return max(now, self._last_step_time)

    def _validate_if_due(self) -> None:
        if self.runner.val_loop is None or self._epoch < self.val_begin:
            return
        is_due = self._epoch // self.val_interval > self._last_val_epoch // self.val_interval
        ends_in_time = self._last_step_time + self._val_seconds < self._get_deadline()
        val_seconds = self._total_val_seconds + self._val_seconds
        can_validate = ends_in_time and self._is_within_budget(val_seconds, MAX_VAL_FRACTION)
        if self.progress == 1 or (is_due and can_validate):
            start_time = self._broadcast_time()
            self.runner.val_loop.run()
            self._val_seconds = self._broadcast_time() - start_time
            self._total_val_seconds += self._val_seconds
            self._last_val_epoch, self._pending_probes = self._epoch, []

    @torch.no_grad()
    def _probe_validation(self) -> None:
        """Estimate the duration of a validation from a few batches."""
        self._pending_probes = [point for point in self._pending_probes if point > self.progress]
        if self.runner.val_loop is None:
            return
        loader, model = self.runner.val_dataloader, self.runner.model
        max_seconds = MAX_PROBE_FRACTION * 60 * self.max_minutes
        self.runner.call_hook("before_val_probe")
        model.eval()
        times = [self.get_elapsed_seconds()]
        for batch in islice(loader, PROBE_BATCHES):
            model.val_step(batch)
            times.append(self.get_elapsed_seconds())
            if len(times) > 2 and times[-1] - times[0] > max_seconds:
                break
        model.train()
        self.total_probe_seconds += times[-1] - times[0]
        if broadcast_from_rank_zero(times[-1] - times[0] > 2 * max_seconds):
            self._pending_probes = []
        times = times[1:] if len(times) > 2 else times  # the first batch also starts the workers
        batch_seconds = (times[-1] - times[0]) / max(1, len(times) - 1)
        self._val_seconds = broadcast_from_rank_zero(batch_seconds * len(loader) * METRIC_OVERHEAD)
        if self._get_deadline() > self._get_latest_stop_time():
            self._pending_probes = []
            startup = format_duration(self._train_start_time - self._resumed_seconds)
            self.runner.log_message(
                f"{self.max_minutes:g} minutes are too few, so the run will end late. Starting "
                f"took {startup}, and validating takes about {format_duration(self._val_seconds)}."
            )

    def _broadcast_time(self) -> float:
        return broadcast_from_rank_zero(self.get_elapsed_seconds())

    def _get_latest_stop_time(self) -> float:
        """Return the last time that still leaves one save and one validation within the budget."""
        return 60 * self.max_minutes - self._save_seconds - self._val_seconds

    def _get_deadline(self) -> float:
        """Return the time at which training stops."""
        return max(self._get_latest_stop_time(), self._train_start_time + self._min_train_seconds)

    def _is_within_budget(self, seconds: float, fraction: float) -> bool:
        return seconds <= fraction * (self._last_step_time - self._train_start_time)

    def _count_completed_epochs(self) -> int:
        return math.floor(self.progress * self._max_epochs)


def select_train_loop(train_cfg: Any) -> Any:
    """Return `train_cfg`, with `TimedTrainLoop` as its type if it sets `max_minutes`."""
    if not isinstance(train_cfg, dict):
        return train_cfg
    if train_cfg.get("max_minutes") is None:
        return {key: value for key, value in train_cfg.items() if key != "max_minutes"}
    if train_cfg.get("type") != "EpochBasedTrainLoop" and not train_cfg.get("by_epoch"):
        raise UserError("--minutes, or train_cfg.max_minutes, needs a config that trains by epochs")
    loop_cfg = {key: value for key, value in train_cfg.items() if key != "by_epoch"}
    return loop_cfg | {"type": TimedTrainLoop}
