"""`s2anet benchmark`: measure inference speed."""

from argparse import ArgumentParser, Namespace

from s2anet.cli.arguments import add_int_argument, add_shared_arguments, parse_positive_float
from s2anet.utils.console import format_count, print_message, print_table

HELP = "Measure a model's speed on this computer, in each installed runtime."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet benchmark` to `parser`."""
    parser.add_argument("model", help="a checkpoint, or an exported model")
    parser.add_argument(
        "--images", nargs="+", default=[], metavar="PATH", help="files or directories to sample"
    )
    add_shared_arguments(parser, "--tile")
    add_int_argument(parser, "--tiles", "the tile count", default=10)
    parser.add_argument(
        "--gsd",
        type=parse_positive_float,
        default=0.5,
        metavar="METERS",
        help="the ground sample distance; default: 0.5",
    )
    add_int_argument(parser, "--threads", "the CPU thread count; default: torch's")
    add_shared_arguments(parser, "--config", "--device")


def run(args: Namespace) -> None:
    """Time `args.model` in each runtime, and print a table with a column for each."""
    from s2anet.apis.prediction.inputs import find_images

    images = find_images(args.images)
    import torch

    from s2anet.apis.backends.loading import load_backend
    from s2anet.apis.benchmark import run_benchmark, sample_tiles

    torch.set_num_threads(args.threads or torch.get_num_threads())
    card = load_backend(args.model, args.config, args.device).card
    policy = card.tiling.with_overrides(args.tile)
    tiles = sample_tiles(images, card, policy.size, args.tiles)
    print_message(
        f"Timing {format_count(len(tiles), 'tile')} of {policy.size} pixels on "
        f"{format_count(torch.get_num_threads(), 'thread')}. The area assumes an overlap of "
        f"{policy.overlap}, at {args.gsd:g} m per pixel."
    )
    if not images:
        print_message("The tiles are blank, the fastest case. Pass --images for real ones.")
    timings = list(run_benchmark(args.model, args.config, args.device, tiles))
    tile_area_km2 = ((policy.size - policy.overlap) * args.gsd / 1000) ** 2
    rows = [["ms per tile", *(f"{1000 * t.seconds:.0f}" for t in timings)]]
    for stage in ("input", "backbone", "neck", "head", "network", "boxes"):
        cells = [f"{1000 * t.stages[stage]:.0f}" if stage in t.stages else "" for t in timings]
        if any(cells):
            rows.append([f"  {stage}", *cells])
    rows.append(["km² per minute", *(f"{60 * tile_area_km2 / t.seconds:.1f}" for t in timings)])
    peak_memory = (f"{t.peak_bytes / 1e6:.0f}" if t.peak_bytes else "" for t in timings)
    rows.append(["Peak memory, MB", *peak_memory])
    print_table(["", *(timing.runtime for timing in timings)], rows)
