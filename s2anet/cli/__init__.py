"""The `s2anet` command line.

Each command is a module with `HELP`, `add_arguments` and `run`. It imports torch only inside `run`,
so that `--help` and the data commands start quickly.
"""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from s2anet.errors import IgnoredSettingWarning, UserError, format_suggestion
from s2anet.utils.console import clear_status
from s2anet.version import __version__

__all__ = ["main"]

COMMAND_NAMES = (
    *("demo", "train", "test", "eval", "predict", "export", "benchmark"),
    *("models", "config", "info", "browse", "anchors"),
    *("check", "convert", "split", "doctor", "cache"),
)
COMMANDS = {name: import_module(f"s2anet.cli.{name}") for name in COMMAND_NAMES}
MISSING_LIBGL_MESSAGE = (
    "opencv-python needs libGL, which this system lacks. Install it (libgl1 on Debian), or run: "
    "pip uninstall -y opencv-python && pip install opencv-python-headless"
)


def parse_command_line(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """Return the command name and arguments in `argv`, where flags and positionals may be mixed."""
    parser = argparse.ArgumentParser(
        prog="s2anet", description="Detect rotated objects in aerial images with S2A-Net."
    )
    parser.add_argument("--version", action="version", version=f"s2anet {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        subparsers.add_parser(name, help=module.HELP, description=module.HELP)
    name, *tokens = argv or [""]
    if name not in COMMANDS:
        if hint := not name.startswith("-") and format_suggestion(name, COMMANDS):
            parser.error(f"unknown command {name}.{hint}")
        parser.parse_args(argv[:1])  # prints help, the version or an error, and exits
    subparser = subparsers.choices[name]
    COMMANDS[name].add_arguments(subparser)
    tokens = list(map(_escape_negative_number, tokens))
    args, unknown = subparser.parse_known_intermixed_args(tokens)
    for flag in (token.partition("=")[0] for token in unknown if token.startswith("-")):
        flags = re.findall(r"--[\w-]+", subparser.format_usage())
        subparser.error(f"unknown option {flag}.{format_suggestion(flag, flags)}")
    if unknown:
        subparser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return name, args


def _escape_negative_number(token: str) -> str:
    """Prefix a space, which float() ignores, or argparse takes a nodata of -3.4e38 for a flag."""
    return f" {token}" if re.fullmatch(r"-([\d.]+e[-+]?\d+|\d+\.|inf)", token, re.I) else token


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    command, args = parse_command_line(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names may contain undecodable bytes
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", IgnoredSettingWarning)
            COMMANDS[command].run(args)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except (UserError, OSError, ImportError) as error:
        message = _format_error(error)
        if message is None or os.environ.get("S2ANET_TRACEBACK") == "1":
            raise
        clear_status()
        print(f"s2anet {command}: error: {message}", file=sys.stderr)
        return 1
    return 0


def _format_error(error: Exception) -> str | None:
    """Return the message to print for `error`, or None if it needs a traceback."""
    if isinstance(error, ImportError):
        return MISSING_LIBGL_MESSAGE if "libGL" in str(error) or "libxcb" in str(error) else None
    # An error from a DataLoader worker has the worker's traceback in its message.
    return str(error).rpartition("UserError: ")[2].strip()
