"""Keeps the losses on the device until a step logs, and then reads them in one transfer.

Reading a value from a GPU blocks the host until the GPU has finished its queue. The GPU then idles
until the host has queued more work.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook, LoggerHook, RuntimeInfoHook
from mmengine.runner import Runner
from torch import Tensor

from s2anet.engine.optimizers.wrappers import redirect_grad_norm
from s2anet.engine.runner_state import list_optim_wrappers
from s2anet.registry import HOOKS

DEFAULT_INTERVAL = 10  # steps between reads, if the run has no LoggerHook


class Step(NamedTuple):
    """The record of one training step.

    Attributes:
        number: the step's position in the run, from 1.
        rate: the learning rate that the step used.
        losses: the losses, and any other scalars that the model reports, by name.
    """

    number: int
    rate: float
    losses: dict[str, Any]


@HOOKS.register_module()
class StepLogHook(RuntimeInfoHook):
    """The runner's `RuntimeInfoHook`, which reads the losses and passes them to each `StepReader`.

    Args:
        lazy: read only on the steps that log. The default is True except on a CPU, where a read
            does not block.
    """

    def __init__(self, lazy: bool | None = None) -> None:
        self._lazy = get_device() != "cpu" if lazy is None else lazy
        self._pending_steps: list[Step] = []  # their losses are still tensors
        self._norms: list[Tensor] = []
        self._exit_stack = ExitStack()

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        log_intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._intervals = (log_intervals or [DEFAULT_INTERVAL]) if self._lazy else [1]
        self._first_step = runner.iter
        if getattr(runner, "step_hook", None) is None:  # else that hook calls `after_clip_grad`
            record_norm = partial(self.after_clip_grad, runner)
            for wrapper in list_optim_wrappers(runner.optim_wrapper):
                self._exit_stack.enter_context(redirect_grad_norm(wrapper, record_norm))

    def after_train(self, runner: Runner) -> None:
        super().after_train(runner)
        self._exit_stack.close()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        losses = {k: v.detach() if isinstance(v, Tensor) else v for k, v in (outputs or {}).items()}
        self._pending_steps.append(Step(runner.iter + 1, _get_learning_rate(runner), losses))
        if (
            any(self.every_n_inner_iters(batch_idx, interval) for interval in self._intervals)
            or self.end_of_epoch(runner.train_dataloader, batch_idx)
            or runner.iter in (self._first_step, runner.max_iters - 1)
        ):
            self._read_pending_steps(runner)

    def after_clip_grad(self, runner: Runner, norm: Tensor) -> None:
        self._norms.append(norm)

    def after_train_epoch(self, runner: Runner) -> None:
        self._read_pending_steps(runner)

    def before_val(self, runner: Runner) -> None:
        self._read_pending_steps(runner)
        super().before_val(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._read_pending_steps(runner)

    def _read_pending_steps(self, runner: Runner) -> None:
        pending, norms, self._pending_steps, self._norms = self._pending_steps, self._norms, [], []
        if not pending:
            return
        values = [*norms, *(value for step in pending for value in step.losses.values())]
        numbers = iter(_to_floats(values))
        for _ in norms:
            runner.message_hub.update_scalar("train/grad_norm", next(numbers))
        steps = [step._replace(losses={k: next(numbers) for k in step.losses}) for step in pending]
        for step in steps:
            for name, value in step.losses.items():
                runner.message_hub.update_scalar(f"train/{name}", value)
        runner.call_hook("after_steps", steps=steps)


class StepReader(Hook):
    """The base class of hooks that need the losses as floats, without blocking on the GPU."""

    def after_steps(self, runner: Runner, steps: list[Step]) -> None:
        """Handle `steps`, the steps since the last call. On a GPU there may be several."""
        raise NotImplementedError

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not any(isinstance(hook, StepLogHook) for hook in runner.hooks):  # mmengine's runner
            losses = {name: value.item() for name, value in outputs.items()}
            self.after_steps(runner, [Step(runner.iter + 1, _get_learning_rate(runner), losses)])


def _get_learning_rate(runner: Runner) -> float:
    """Return the rate of the last step. A scheduler may already have changed the optimizer's."""
    name = next(name for name in runner.optim_wrapper.get_lr() if not name.endswith("base_lr"))
    return float(runner.message_hub.get_scalar(f"train/{name}").current())


def _to_floats(values: list[Any]) -> list[float]:
    """Convert `values` to floats, with one transfer for all tensors on the device."""
    device_values = [value.reshape(()) for value in values if _is_on_device(value)]
    host_values = iter(torch.stack(device_values).tolist() if device_values else ())
    return [next(host_values) if _is_on_device(value) else float(value) for value in values]


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
