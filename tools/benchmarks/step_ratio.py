"""Compare the time of a training step on one thread with that of another checkout.

Each checkout runs in a separate process, and their steps alternate. Data loading is not timed.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
WARMUP_STEPS = 3


def train(checkout: Path, config: str, options: dict[str, Any], connection: Connection) -> None:
    """Train `config` with the s2anet in `checkout`, one step per message on `connection`.

    Use only documented names here, so that other releases work too.
    """
    sys.path.insert(0, str(checkout.resolve()))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    from mmengine.hooks import Hook

    from s2anet.engine import Runner, load_config

    class StepTimerHook(Hook):
        def before_train_iter(self, *args: Any, **kwargs: Any) -> None:
            connection.recv()
            self.start_time = time.perf_counter()

        def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
            connection.send(time.perf_counter() - self.start_time)

    cfg = load_config(config, options)
    cfg.model.backbone.init_cfg = None  # avoid a download
    cfg.optim_wrapper.optimizer.lr *= 1e-3  # avoid divergence
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    cfg.merge_from_dict({"env_cfg.mp_cfg.mp_start_method": "spawn"})  # already set in this process
    runner = Runner.from_cfg(cfg)
    runner.register_hook(StepTimerHook())
    runner.train()


def time_step(connection: Connection) -> float:
    """Run one step of the process behind `connection`, and return its seconds."""
    connection.send(None)
    return connection.recv()


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a data directory")
    parser.add_argument("other", type=Path, help="the other checkout, with its kernels built")
    parser.add_argument("--config", default="s2anet_r18_fpn_tiny")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--heading", action="store_true", help="enable headings in this checkout only"
    )
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    context, processes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as directory:
        for name, checkout in (("other", args.other), ("this", CHECKOUT)):
            parent_end, child_end = context.Pipe()
            options = {"data_root": args.data, "work_dir": f"{directory}/{name}"}
            options |= {"heading": True} if args.heading and name == "this" else {}
            arguments = checkout, args.config, options, child_end
            processes[parent_end] = context.Process(target=train, args=arguments, daemon=True)
            processes[parent_end].start()
            child_end.close()  # so that recv() raises if the child fails
        rounds = [list(map(time_step, processes)) for _ in range(WARMUP_STEPS + args.steps)][
            WARMUP_STEPS:
        ]
        for process in processes.values():
            process.kill()
    other, this = map(median, zip(*rounds, strict=True))
    ratio = median(a / b for a, b in rounds)
    print(f"{args.config}: {other:.3f} s in {args.other}, {this:.3f} s here: speedup {ratio:.3f}")


if __name__ == "__main__":
    main()
