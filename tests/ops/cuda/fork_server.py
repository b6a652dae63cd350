"""Runs pytest in forked child processes, so that torch is imported once for all runs.

Each line of standard input is a JSON request with the keys `arguments`, `env` and `log_path`. The
reply is a line with the child's exit status. A child that crashes does not affect later runs.
"""

import gc
import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

PRELOADED_MODULES = ("cv2", "shapely", "torch", "torch.testing", "s2anet.cli", "s2anet.ops")


def run_child(arguments, env, log_path):
    """Run pytest with its output redirected to `log_path`, and exit with its status."""
    with Path(log_path).open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(env)
    status = pytest.main(arguments)
    sys.stdout.flush()
    os._exit(status)


def serve_requests():
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()  # keeps collections in a child from traversing the imported objects
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            run_child(**json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve_requests()
