"""The hook that installs the fixed-shape step in a run."""

import time
from typing import Any

import torch
from mmengine.hooks import Hook

from s2anet.engine.runner_state import unwrap_model
from s2anet.engine.step import obstacles
from s2anet.engine.step.static_step import StaticStep

# Compilation takes one or two minutes, and roughly doubles the speed.
MIN_SECONDS_TO_COMPILE = 240
TIMED_STEPS = range(10, 20)  # relative to the first step; they predict the run's duration
MIN_TRITON_CAPABILITY = 7, 0


class StaticStepHook(Hook):
    """A hook that replaces the model's `train_step` with a `StaticStep` during training.

    `Runner` registers it, so configs do not list it. On a GPU it compiles the step if the run is
    long enough.
    """

    priority = "HIGHEST"

    def __init__(self) -> None:
        self.step: StaticStep | None = None

    def before_train(self, runner: Any) -> None:
        model = unwrap_model(runner.model)
        step = self.step = StaticStep(model, runner.optim_wrapper, runner.log_message)
        batch_obstacle = runner.batch_obstacle or obstacles.find_batch_obstacle(runner)
        if obstacle := batch_obstacle or obstacles.find_capture_obstacle(runner):
            step.graphs.disable(obstacle)
        step.needs_samples = bool(batch_obstacle)
        self._first_iter, self._has_user_code = runner.iter, obstacles.has_user_code(runner)
        self._device = next(runner.model.parameters()).device
        if options := runner.cfg.get("compile"):
            step.compile(**options if isinstance(options, dict) else {})

        def train_step(data: Any, optim_wrapper: Any) -> dict[str, torch.Tensor]:
            losses = step.run(data)
            if step.grad_norm is not None:
                runner.call_hook("after_clip_grad", norm=step.grad_norm)
            return losses

        vars(runner.model)["train_step"] = train_step

    def before_train_epoch(self, runner: Any) -> None:
        if self.step and self._has_user_code:
            self.step.graphs.reset_verification()
            self.step.update.graphs.reset_verification()

    def after_train_iter(self, runner: Any, **batch: Any) -> None:
        index = runner.iter - self._first_iter
        is_automatic = runner.cfg.get("compile") is None and self._device.type == "cuda"
        if not (is_automatic and self.step and index in (TIMED_STEPS.start, TIMED_STEPS.stop)):
            return
        torch.cuda.synchronize()
        now = time.monotonic() - get_setup_seconds(runner)
        if index == TIMED_STEPS.start:
            self._timing_start = now
            return
        seconds = (now - self._timing_start) / len(TIMED_STEPS) * (runner.max_iters - runner.iter)
        if hasattr(runner.train_loop, "get_remaining_train_seconds"):
            seconds = runner.train_loop.get_remaining_train_seconds()
        is_supported = torch.cuda.get_device_capability(self._device) >= MIN_TRITON_CAPABILITY
        is_static = self.step.graphs.is_enabled and self.step.has_one_shape
        if seconds >= MIN_SECONDS_TO_COMPILE and is_supported and is_static:
            runner.log_message("Compiling the step takes a minute or two. compile=False skips it.")
            self.step.compile()

    def before_val(self, runner: Any) -> None:
        if self.step:
            self.step.graphs.release_if_memory_is_low()

    before_val_probe = before_val

    def after_train(self, runner: Any) -> None:
        vars(runner.model).pop("train_step", None)
        if self.step:
            self.step.graphs.release_graphs()
            self.step.update.graphs.release_graphs()


def get_setup_seconds(runner: Any) -> float:
    """Return the time that the steps of `runner` spent on warm-up, capture and compilation."""
    step = getattr(getattr(runner, "step_hook", None), "step", None)
    return step.graphs.setup_seconds + step.update.graphs.setup_seconds if step else 0.0
