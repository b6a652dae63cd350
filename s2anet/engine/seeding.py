"""Seeds that depend only on the run's seed, epoch and rank, so a resumed run repeats exactly."""

import random
from ctypes import c_double

import numpy as np
import torch

from s2anet.progress import share_progress


def derive_seed(*entropy: int) -> int:
    """Hash the integers in `entropy` to one 32-bit seed."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def seed_generators(*entropy: int) -> None:
    """Seed the global generators of Python, NumPy and torch from the integers in `entropy`."""
    seed = derive_seed(*entropy)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def init_worker(rank: int, progress: c_double, worker_id: int) -> None:
    """Seed a data worker of `rank`, and connect it to the shared `progress` value.

    mmengine's `worker_init_fn` uses the same seed in every epoch, which repeats the augmentations.
    """
    seed_generators(torch.initial_seed(), rank)  # the loader draws it per worker and epoch
    share_progress(progress)
