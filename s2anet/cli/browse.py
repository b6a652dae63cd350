"""`s2anet browse`: visualize training samples."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from s2anet.cli.arguments import add_int_argument, add_shared_arguments, get_config_overrides
from s2anet.utils.console import format_count, print_message

HELP = "Draw augmented training samples with their targets."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet browse` to `parser`."""
    add_shared_arguments(parser, "config", "--data", "--cfg-options")
    parser.add_argument(
        "--out", type=Path, default="work_dirs/browse", metavar="DIR", help="default: %(default)s"
    )
    add_int_argument(parser, "--samples", "the sample count", default=16)
    add_int_argument(parser, "--seed", "the random seed", default=1)


def run(args: Namespace) -> None:
    """Write `args.samples` augmented samples to the directory `args.out`."""
    from s2anet.apis.inspection import draw_training_samples
    from s2anet.datasets.images.io import write_image
    from s2anet.datasets.overwrite_checks import isolate_output_directory
    from s2anet.utils.filesystem import stage_directory

    if args.data:
        isolate_output_directory("--out", args.out, Path(args.data))
    images = draw_training_samples(args.config, get_config_overrides(args), args.samples, args.seed)
    with stage_directory(args.out) as staging_directory:
        for number, image in enumerate(images, start=1):
            write_image(staging_directory / f"sample_{number:03}.png", image)
    samples = format_count(args.samples, "sample")
    print_message(f"Drew {samples} in {args.out}. Training ignores the gray boxes.")
