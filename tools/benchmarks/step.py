"""Time real training steps, and count their operator calls, launches and synchronizations."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import profiling
import torch
from mmengine.config import DictAction
from mmengine.device import get_device
from mmengine.hooks import Hook

from s2anet.engine import Runner, load_config


class MeasurementComplete(Exception):
    """Raised to stop training when the measurement is complete."""


class StepTimerHook(Hook):
    """A hook that warms up for `steps`, times as many, then profiles steps that do not log."""

    priority = "LOWEST"
    capturable = True

    def __init__(self, steps: int, profiled_steps: int, device: torch.device) -> None:
        self.steps, self.profiled_steps, self.device = steps, profiled_steps, device
        self.profiler = profiling.create_profiler(device)
        self.times: list[float] = []

    def after_train_iter(self, runner: Runner, **step: Any) -> None:
        step_count = runner.iter + 1
        if step_count in (self.steps, 2 * self.steps):
            torch.get_device_module(self.device).synchronize()
            self.times.append(time.perf_counter())
        if step_count == 2 * self.steps:
            self.batch_size = runner.train_dataloader.batch_size
            self.profiler.start()
        if step_count == 2 * self.steps + self.profiled_steps:
            self.profiler.stop()
            raise MeasurementComplete


def train(args: argparse.Namespace, timer: StepTimerHook, work_dir: str) -> None:
    """Train in `work_dir` until `timer` has finished."""
    cfg = load_config(args.config, {"data_root": args.data, "work_dir": work_dir})
    cfg.model.backbone.init_cfg = None  # avoid a download
    cfg.optim_wrapper.optimizer.lr *= 1e-3  # avoid divergence
    cfg.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 3 * args.steps}
    cfg.train_dataloader.sampler = {"type": "InfiniteSampler"}
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks.logger.interval = min(args.steps, cfg.default_hooks.logger.interval)
    if args.size:
        resize = {"type": "Resize", "scale": (args.size, args.size)}
        cfg.train_dataloader.dataset.pipeline.insert(-1, resize)
    if args.amp:
        cfg.optim_wrapper.type = "AmpOptimWrapper"
    cfg.merge_from_dict(args.cfg_options)
    runner = Runner.from_cfg(cfg)
    runner.register_hook(timer)
    with suppress(MeasurementComplete):
        runner.train()


def print_report(timer: StepTimerHook, kernels: int, json_path: Path | None) -> None:
    """Print the results of `timer` and its `kernels` slowest kernels, and write `json_path`."""
    events, steps, device = timer.profiler.events(), timer.profiled_steps, timer.device
    step_ms = (timer.times[1] - timer.times[0]) * 1000 / timer.steps
    timing = {"step_ms": step_ms, "images_per_second": 1000 * timer.batch_size / step_ms}
    if json_path:
        json_path.write_text(json.dumps(timing))
    by_kernel = profiling.sum_time_by_kernel(events)
    device_ms = by_kernel.total() / steps / 1000 or step_ms
    s2anet_ms = profiling.sum_time_by_s2anet_operator(events, device).total() / steps / 1000
    rows = {
        "Time": f"{step_ms:.1f} ms",
        "Images per second": f"{timing['images_per_second']:,.1f}",
        "Operator calls": f"{profiling.count_operator_calls(events) / steps:,.0f}",
        "Synchronizations": f"{profiling.count_synchronizations(events, device) / steps:g}",
        "In s2anet's ops": f"{s2anet_ms:.2f} ms, {s2anet_ms / device_ms:.1%} of device time",
    }
    if device.type == "cuda":
        rows["Launches"] = f"{len(profiling.select_device_events(events)) / steps:,.0f}"
        rows["Device time"] = f"{device_ms:.1f} ms"
        rows["Peak memory"] = f"{torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
    print("| Per step | |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")
    for kernel, total in by_kernel.most_common(kernels):
        print(f"{total / steps:8.0f} us  {kernel[:150]}")


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a data directory")
    parser.add_argument("--config", default="s2anet_r50_fpn_1x_dota")
    parser.add_argument("--size", type=int, help="resize the tiles to this side")
    parser.add_argument("--amp", action="store_true")
    parser.add_argument(
        "--steps", type=int, default=40, help="the number of warmup and of timed steps"
    )
    parser.add_argument(
        "--kernels", type=int, default=0, help="list this many of the slowest kernels"
    )
    parser.add_argument("--json", type=Path, help="also write the timing to this file")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, default={})
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    timer = StepTimerHook(args.steps, min(5, args.steps - 1), torch.device(get_device()))
    with tempfile.TemporaryDirectory() as work_dir, redirect_stdout(sys.stderr):
        train(args, timer, work_dir)
    print_report(timer, args.kernels, args.json)


if __name__ == "__main__":
    main()
