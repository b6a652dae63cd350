"""`s2anet config`: print or minimize a config."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from s2anet.cli.arguments import add_shared_arguments, get_config_overrides
from s2anet.errors import UserError
from s2anet.utils.console import print_message

HELP = "Print a config with inherited fields resolved, or write it as a minimal s2anet config."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet config` to `parser`."""
    add_shared_arguments(parser, "config", "--data", "--cfg-options")
    parser.add_argument(
        "--out", type=Path, metavar="FILE.py", help="write only what differs from a shipped config"
    )


def run(args: Namespace) -> None:
    """Print the resolved `args.config`, or write its minimal form to `args.out`."""
    if args.out and (args.out.suffix != ".py" or args.out.exists()):
        raise UserError(f"--out must be a new file that ends in .py, got {args.out}")
    from s2anet.engine import load_config
    from s2anet.engine.config.fields import is_s2anet_config
    from s2anet.engine.config.minimization import format_minimal_config
    from s2anet.utils.filesystem import write_atomically

    with redirect_stdout(sys.stderr):  # stdout must contain only the config
        cfg = load_config(args.config, get_config_overrides(args))
    if args.out is None:
        print(cfg.pretty_text)
        return
    if not is_s2anet_config(cfg):
        raise UserError(f"--out is for rotated detectors; {args.config} is a standard mmdet config")
    with write_atomically(args.out) as temporary_path:
        temporary_path.write_text(format_minimal_config(cfg), encoding="utf-8")
    print_message(f"Wrote {args.out}")
