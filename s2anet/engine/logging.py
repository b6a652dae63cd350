"""Keeps OpenMMLab's start-up output and internal warnings off the console."""

import logging
import re
import warnings

from mmengine.logging import MMLogger

IGNORED_WARNING_PATTERN = re.compile(
    '"FileClient" will be deprecated|"HardDiskBackend" is the alias'
    "|is skipped since its requires_grad=False"  # once per frozen weight, with a paramwise_cfg
)


def limit_console_to_warnings(logger: MMLogger) -> MMLogger:
    """Return `logger`, changed to print only actionable warnings. Its file gets every record."""
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.setLevel(max(handler.level, logging.WARNING))
            handler.addFilter(lambda record: not IGNORED_WARNING_PATTERN.search(str(record.msg)))
    # Resuming replays the schedule before the first optimizer step, intentionally.
    warnings.filterwarnings("ignore", "Detected call of `scheduler.step", module="mmengine")
    warnings.filterwarnings("ignore", "`torch.cuda.amp.GradScaler", module="mmengine")
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    # The shipped configs set num_workers for a GPU. On a CPU those workers are mostly idle.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return logger
