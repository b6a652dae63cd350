"""`s2anet train`: train a detector."""

import time
from argparse import ArgumentParser, Namespace

from s2anet.cli.arguments import (
    add_int_argument,
    add_run_arguments,
    add_shared_arguments,
    add_size_argument,
    get_run_kwargs,
    parse_positive_float,
)

HELP = "Train a detector, with periodic validation."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet train` to `parser`."""
    add_shared_arguments(parser, "config")
    add_run_arguments(parser)
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument(
        "--minutes",
        type=parse_positive_float,
        metavar="N",
        help="the time limit, including validation and saving",
    )
    add_int_argument(duration, "--epochs", "the epoch count; schedule milestones scale with it")
    add_int_argument(parser, "--batch-size", "per process; the learning rate is adjusted to it")
    input_size = parser.add_mutually_exclusive_group()
    add_size_argument(input_size, "--size", "the tile side, or the long side of resized images")
    add_size_argument(input_size, "--whole", "disable tiling, and resize images to this long side")
    parser.add_argument(
        "--finetune",
        metavar="CHECKPOINT",
        help="start from this s2anet or third-party checkpoint; its classes may differ",
    )
    parser.add_argument(
        "--teacher", metavar="CHECKPOINT", help="also distill from this more accurate model"
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="resume from this checkpoint; default: the latest in --work-dir",
    )
    parser.add_argument(
        "--heading",
        nargs="*",
        metavar="CLASS",
        help="also learn the headings of these classes; default: all that may have a front",
    )
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")
    parser.add_argument(
        "--auto-scale-lr", action="store_true", help="scale the learning rate with the total batch"
    )


def run(args: Namespace) -> None:
    """Call `s2anet.train` with `args`."""
    start_time = time.monotonic()
    from s2anet import train
    from s2anet.utils.distributed import leave_group

    names = "minutes", "epochs", "batch_size", "size", "whole", "finetune", "teacher"
    kwargs = get_run_kwargs(args, *names, "amp", "auto_scale_lr")
    heading = True if args.heading == [] else args.heading
    train(args.config, resume=args.resume or False, heading=heading, started=start_time, **kwargs)
    leave_group()
