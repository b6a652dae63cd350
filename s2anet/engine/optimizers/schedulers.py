"""Learning rate schedules that follow the run's progress, in steps or in time."""

import math
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import _ParamScheduler
from mmengine.optim.scheduler import LinearParamScheduler
from mmengine.runner import Runner

from s2anet.engine.timed_loop import TimedTrainLoop
from s2anet.errors import UserError, check_choice
from s2anet.progress import run_progress
from s2anet.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class ProgressLR(_ParamScheduler):
    """A complete schedule in fractions of the run, which suits any run length and dataset size.

    Args:
        optimizer: the optimizer or its wrapper, which the runner passes.
        warmup: the fraction of the run over which the rate rises linearly.
        hold: the fraction for which it then stays constant.
        decay: the shape of its decrease over the remainder: "cosine" or "linear".
        start_factor: the first rate, as a multiple of the optimizer's.
        end_factor: the last rate, as a multiple of the optimizer's.
        end: not used; the runner passes it to every scheduler.
    """

    def __init__(
        self,
        optimizer: Any,
        warmup: float = 0.03,
        hold: float = 0.0,
        decay: str = "cosine",
        start_factor: float = 0.05,
        end_factor: float = 0.0,
        end: int | None = None,
    ) -> None:
        check_choice("ProgressLR's decay", decay, ("cosine", "linear"))
        if min(warmup, hold) < 0 or warmup + hold > 1:
            raise UserError(
                f"ProgressLR's warmup and hold are fractions of the run, at most 1 together; got "
                f"{warmup} and {hold}"
            )
        self.warmup, self.hold, self.decay = warmup, hold, decay
        self.start_factor, self.end_factor = start_factor, end_factor
        super().__init__(optimizer, param_name="lr", by_epoch=False)

    def _get_value(self) -> list[float]:
        factor = self._compute_factor(run_progress())
        return [rate * factor for rate in self.base_values]

    def _compute_factor(self, progress: float) -> float:
        if progress < self.warmup:
            return self.start_factor + (1 - self.start_factor) * progress / self.warmup
        if progress <= (decay_start := self.warmup + self.hold):
            return 1
        fraction = (progress - decay_start) / (1 - decay_start)
        level = (1 + math.cos(math.pi * fraction)) / 2 if self.decay == "cosine" else 1 - fraction
        return self.end_factor + (1 - self.end_factor) * level


class ScheduleHook(ParamSchedulerHook):
    """mmengine's scheduler hook, extended to `ProgressLR` and to timed runs.

    A timed run steps each scheduler to the position that an epoch-based run would have at the
    same progress.
    """

    def before_train(self, runner: Runner) -> None:
        self._position = 0
        self._advance_schedulers(runner, runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        if isinstance(runner.train_loop, TimedTrainLoop):
            self._advance_schedulers(runner, runner.iter + 1)
        else:
            super().after_train_iter(runner, batch_idx, **batch)

    def after_train_epoch(self, runner: Runner) -> None:
        if not isinstance(runner.train_loop, TimedTrainLoop):
            super().after_train_epoch(runner)

    def _advance_schedulers(self, runner: Runner, step_count: int) -> None:
        loop, configured = runner.train_loop, runner.param_schedulers or []
        groups = configured.values() if isinstance(configured, dict) else [configured]
        schedulers = [scheduler for group in groups for scheduler in group]
        if isinstance(loop, TimedTrainLoop):
            position = math.floor(loop.progress * loop.planned_steps)
            # On a small dataset, a warm-up may cover most planned steps but few actual steps.
            for warmup in filter(_is_warmup, schedulers):
                while warmup._global_step < max(position, step_count):
                    warmup.step()
            others = [scheduler for scheduler in schedulers if not _is_warmup(scheduler)]
            while self._position < position:
                self._position += 1
                for scheduler in others:
                    if not scheduler.by_epoch or self._position % len(loop.dataloader) == 0:
                        scheduler.step()
        for scheduler in schedulers:
            if isinstance(scheduler, ProgressLR):
                scheduler.step()


def _is_warmup(scheduler: _ParamScheduler) -> bool:
    is_linear = isinstance(scheduler, LinearParamScheduler)
    is_rising = is_linear and scheduler.start_factor < scheduler.end_factor
    return is_rising and scheduler.begin == 0 and not scheduler.by_epoch
