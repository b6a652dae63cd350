"""Measure the throughput of one data loader worker, in augmented 1024 x 1024 tiles per second."""

import argparse
import tempfile
import time
from itertools import chain, islice, repeat

from s2anet.engine import Runner, load_config

CONFIGS = ("s2anet_r50_fpn_1x_dota", "s2anet_r50_fpn_rr-1x_dota-ms")
WARMUP_BATCHES, TIMED_BATCHES = 5, 150


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dota", help="a directory of full DOTA scenes")
    data = parser.parse_args().dota
    loader_options = {
        "train_dataloader.num_workers": 1,
        "train_dataloader.persistent_workers": True,
    }
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as work_dir:
            options = {
                "data_root": data,
                "work_dir": work_dir,
                "tiling.scales": [1.0],
                **loader_options,
            }
            loader = Runner.from_cfg(load_config(name, options)).train_dataloader
            batches = chain.from_iterable(repeat(loader))
            list(islice(batches, WARMUP_BATCHES))
            start = time.perf_counter()
            tile_count = sum(len(batch["inputs"]) for batch in islice(batches, TIMED_BATCHES))
            print(f"{name}: {tile_count / (time.perf_counter() - start):.1f} tiles per second")


if __name__ == "__main__":
    main()
