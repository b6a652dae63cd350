"""`s2anet test`: evaluate a checkpoint on a dataset."""

from argparse import ArgumentParser, Namespace

from s2anet.cli import arguments

HELP = "Score a checkpoint on full images, or write a submission for unlabeled ones."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet test` to `parser`."""
    parser.add_argument("config", nargs="?", **arguments.SHARED_ARGUMENTS["--config"])
    parser.add_argument(
        "checkpoint", help="from s2anet, the authors' code or mmrotate; or an exported model"
    )
    arguments.add_run_arguments(parser)
    arguments.add_shared_arguments(parser.add_mutually_exclusive_group(), "--tile", "--resize")
    parser.add_argument("--out", metavar="FILE.pkl", help="also dump each tile's raw predictions")
    parser.add_argument("--show-dir", metavar="DIR", help="draw detections next to the labels")
    parser.add_argument(
        "--tta", action="store_true", help="test-time augmentation: flips and rescaling"
    )
    parser.add_argument(
        "--sparse", action="store_true", help="skip the background on a CPU, as predict does"
    )


def run(args: Namespace) -> None:
    """Call `s2anet.evaluate` with `args`."""
    from s2anet import evaluate
    from s2anet.utils.distributed import leave_group

    kwargs = arguments.get_run_kwargs(args, "tile", "resize", "tta", "sparse", "out", "show_dir")
    evaluate(args.checkpoint, args.config, **kwargs)
    leave_group()
