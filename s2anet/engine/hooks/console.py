"""Prints a run's progress on the console. The log file has the details."""

import time
from collections import defaultdict, deque
from statistics import fmean
from typing import Any

from mmengine.runner import Runner

from s2anet.engine.hooks.step_log import Step, StepReader
from s2anet.engine.step.hook import get_setup_seconds
from s2anet.engine.timed_loop import TimedTrainLoop
from s2anet.registry import HOOKS
from s2anet.utils import console

PRINTED_METRICS = ("mAP", "mAP_area")
SMOOTHING_STEPS = 20
FORECAST_STEPS = 9  # the number of steps that are timed for the forecast


@HOOKS.register_module()
class ConsoleHook(StepReader):
    """A hook that shows progress, losses and validation results in one live console row.

    Args:
        seconds: the interval between printed lines if the output is not a terminal.
    """

    def __init__(self, seconds: float = 20) -> None:
        self._row = console.StatusRow(seconds)
        self._losses: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=SMOOTHING_STEPS))
        self._start_time, self._first_step = time.monotonic(), 0
        self._forecast_start: tuple[int, float] | None = None  # (step, training time)
        self._step_end_time, self._paused_seconds = self._start_time, 0.0
        self._loop: object = None  # `runner.train_loop` would build one in a validation-only run

    def before_train(self, runner: Runner) -> None:
        self._first_step, self._loop = runner.iter, runner.train_loop

    def before_train_epoch(self, runner: Runner) -> None:
        # The time since the last step was that of saving or validation.
        now = self._get_time()
        self._paused_seconds += now - self._step_end_time
        self._step_end_time = now

    after_val = before_train_epoch

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter == self._first_step:  # a resumed run validates first
            self._start_time = time.monotonic()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        self._step_end_time = self._get_time()

    def after_steps(self, runner: Runner, steps: list[Step]) -> None:
        for step in steps:
            for name, value in step.losses.items():
                self._losses[name].append(value)
        last_step = steps[-1].number
        self._show_training_status(runner, last_step)
        training_time = self._get_time() - self._paused_seconds - get_setup_seconds(runner)
        # Timing starts after the first step, which includes the warm-up.
        self._forecast_start = self._forecast_start or (last_step, training_time)
        start_step, start_time = self._forecast_start
        if steps[0].number <= start_step + FORECAST_STEPS <= last_step < runner.max_iters:
            step_seconds = (training_time - start_time) / (last_step - start_step)
            console.print_message(_format_forecast(runner, step_seconds))

    def after_val_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        self._show_batch_count("validating", batch_idx + 1, len(runner.val_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        self._show_batch_count("testing", batch_idx + 1, len(runner.test_dataloader))

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        scores = {key.rpartition("/")[2]: value for key, value in (metrics or {}).items()}
        means = [f"{k} {v:.4f}" for k, v in scores.items() if k.endswith(PRINTED_METRICS)]
        if summary := ", ".join(means):
            if isinstance(runner.train_loop, TimedTrainLoop):
                position = f"step {runner.iter}"
            else:
                position = f"epoch {runner.epoch}/{runner.max_epochs}"
            console.print_message(f"{position}  validation {summary}")

    def _show_training_status(self, runner: Runner, step: int) -> None:
        loop = runner.train_loop
        if isinstance(loop, TimedTrainLoop):
            position = f"step {step}"
            remaining_seconds = 60 * loop.max_minutes - loop.get_elapsed_seconds()
        else:
            epoch = f"epoch {runner.epoch + 1}/{runner.max_epochs}"
            position = f"{epoch}  step {step}/{runner.max_iters}"
            step_seconds = (time.monotonic() - self._start_time) / (step - self._first_step)
            remaining_seconds = step_seconds * (runner.max_iters - step)
        means = {name: fmean(values) for name, values in self._losses.items()}
        total = means.pop("loss")
        terms = ", ".join(f"{k.removeprefix('loss_')} {v:.3f}" for k, v in means.items())
        remaining = console.format_duration(remaining_seconds)
        status = f"{position}  {remaining} left  loss {total:.3f} ({terms})"
        self._row.show(status, persist=step in (self._first_step + 1, runner.max_iters))

    def _show_batch_count(self, activity: str, count: int, total: int) -> None:
        self._row.show(f"{activity}: batch {count}/{total}")
        if count == total:
            console.clear_status()

    def _get_time(self) -> float:
        """Return `time.monotonic()` minus the time of a timed run's validation probes."""
        return time.monotonic() - getattr(self._loop, "total_probe_seconds", 0)


def _format_forecast(runner: Runner, step_seconds: float) -> str:
    loop, completed_steps = runner.train_loop, runner.iter + 1
    prefix = f"At {step_seconds:.3g} s a step"
    if isinstance(loop, TimedTrainLoop):
        step_count = completed_steps + round(loop.get_remaining_train_seconds() / step_seconds)
        steps = console.format_count(step_count, "step")
        return f"{prefix}, about {steps} fit: {step_count / len(loop.dataloader):.1f} passes."
    remaining = console.format_duration(step_seconds * (runner.max_iters - completed_steps))
    return f"{prefix}, training takes about {remaining} more, without validation."
