"""The runner and its components. They are imported lazily, so that `converters` needs no torch."""

from typing import TYPE_CHECKING

from s2anet.utils.lazy_imports import build_lazy_getattr

if TYPE_CHECKING:
    from s2anet.engine.config.loading import load_config
    from s2anet.engine.hooks.checkpoint import CheckpointHook
    from s2anet.engine.hooks.console import ConsoleHook
    from s2anet.engine.hooks.distillation import DistillationHook
    from s2anet.engine.hooks.divergence import DivergenceHook
    from s2anet.engine.hooks.history import HistoryHook
    from s2anet.engine.hooks.step_log import StepLogHook
    from s2anet.engine.metrics import DOTAMetric, DumpDetections
    from s2anet.engine.optimizers.muon import Muon
    from s2anet.engine.optimizers.schedulers import ProgressLR
    from s2anet.engine.runner import Runner

__all__ = [
    "CheckpointHook",
    "ConsoleHook",
    "DOTAMetric",
    "DistillationHook",
    "DivergenceHook",
    "DumpDetections",
    "HistoryHook",
    "Muon",
    "ProgressLR",
    "Runner",
    "StepLogHook",
    "load_config",
]
__getattr__ = build_lazy_getattr(
    __name__,
    {
        "CheckpointHook": ".hooks.checkpoint",
        "ConsoleHook": ".hooks.console",
        "DOTAMetric": ".metrics",
        "DistillationHook": ".hooks.distillation",
        "DivergenceHook": ".hooks.divergence",
        "DumpDetections": ".metrics",
        "HistoryHook": ".hooks.history",
        "Muon": ".optimizers.muon",
        "ProgressLR": ".optimizers.schedulers",
        "Runner": ".runner",
        "StepLogHook": ".hooks.step_log",
        "load_config": ".config.loading",
    },
)
