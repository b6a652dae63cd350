"""Writes a run's training curves and first batch to the work directory."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.dist import master_only
from mmengine.runner import Runner

from s2anet.datasets.images.io import write_image
from s2anet.engine.hooks.step_log import Step, StepReader
from s2anet.engine.sample_drawing import draw_sample
from s2anet.registry import HOOKS
from s2anet.utils.filesystem import stage_directory, write_atomically
from s2anet.visualization.training import make_image_grid, plot_curves

CURVES_FILE_NAME = "curves.csv"
MAX_DRAWN_IMAGES = 8


@HOOKS.register_module()
class HistoryHook(StepReader):
    """A hook that writes curves.csv, curves.png and first_batch.png.

    Args:
        steps: the number of steps that each row of curves.csv averages.
    """

    def __init__(self, steps: int = 10) -> None:
        self.steps = steps
        self._rows: dict[int, dict[str, float]] = defaultdict(dict)  # by step
        self._pending: dict[str, list[float]] = defaultdict(list)

    @master_only
    def before_train(self, runner: Runner) -> None:
        if (path := Path(runner.work_dir, CURVES_FILE_NAME)).exists():
            for row in csv.DictReader(path.read_text().splitlines()):
                if (step := int(row.pop("step"))) <= runner.iter:  # later steps are repeated
                    self._rows[step] = {name: float(text) for name, text in row.items() if text}

    @master_only
    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter == 0:
            classes = runner.train_dataloader.dataset.metainfo["classes"]
            pairs = zip(data_batch["inputs"], data_batch["data_samples"], strict=True)
            images = [draw_sample(*pair, classes) for pair in list(pairs)[:MAX_DRAWN_IMAGES]]
            with write_atomically(Path(runner.work_dir, "first_batch.png")) as file:
                write_image(file, make_image_grid(images))

    @master_only
    def after_steps(self, runner: Runner, steps: list[Step]) -> None:
        for step in steps:
            for name, value in {"lr": step.rate, **step.losses}.items():
                self._pending[name].append(value)
            if step.number % self.steps == 0:
                self._add_row(step.number, runner.epoch + 1)

    @master_only
    def after_train_epoch(self, runner: Runner) -> None:
        self._add_row(runner.iter, runner.epoch + 1)
        self._write_curves(Path(runner.work_dir))

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if self._pending:  # an iteration-based run validates within its only epoch
            self._add_row(runner.iter, runner.epoch + 1)
        if self._rows:
            means = {k.partition("/")[2]: v for k, v in (metrics or {}).items() if "/mAP" in k}
            self._rows[runner.iter] |= means
            self._write_curves(Path(runner.work_dir))

    def _add_row(self, step: int, epoch: int) -> None:
        if self._pending:
            means = {name: fmean(values) for name, values in self._pending.items()}
            self._rows[step] = {"epoch": epoch, **means, **self._rows[step]}
            self._pending.clear()

    def _write_curves(self, directory: Path) -> None:
        names = list(dict.fromkeys(name for row in self._rows.values() for name in row))
        with stage_directory(directory) as staging_directory:
            with (staging_directory / CURVES_FILE_NAME).open("w", newline="") as file:
                writer = csv.DictWriter(file, ["step", *names])
                writer.writeheader()
                for step, row in self._rows.items():
                    writer.writerow({"step": step} | {k: f"{v:.6g}" for k, v in row.items()})
            plot_curves(self._rows, staging_directory / "curves.png")
