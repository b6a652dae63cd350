"""`s2anet split`: cut a dataset into tiles."""

from argparse import ArgumentParser, Namespace

from s2anet.cli.arguments import add_shared_arguments
from s2anet.cli.rewriting import add_rewriting_arguments, read_input_dataset
from s2anet.utils.filesystem import stage_directory

HELP = "Cut a dataset into tiles for mmrotate and other tools. s2anet train does not need this."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet split` to `parser`."""
    add_rewriting_arguments(parser)
    parser.add_argument("--size", type=int, default=1024, help="the tile side; default: 1024")
    parser.add_argument("--overlap", type=int, help="in pixels; default: 200 per 1024 of --size")
    add_shared_arguments(parser, "--scales")
    parser.set_defaults(scales=[1.0])
    pixels = parser.add_argument_group("pixels", "By default, the range is estimated.")
    add_shared_arguments(pixels, "--bands", "--range")


def run(args: Namespace) -> None:
    """Write the tiles and labels of the dataset `args.data` to `args.out`."""
    from s2anet.datasets.discovery.counts import ObjectCounts
    from s2anet.datasets.discovery.dataset_index import filter_labeled
    from s2anet.datasets.images.bit_depth import resolve_dataset_scaling
    from s2anet.datasets.tiling import tile_writer
    from s2anet.structures.pixel_scaling import PixelScaling
    from s2anet.utils.console import format_count, format_name_list, print_message, track_progress

    overlap = args.size * 200 // 1024 if args.overlap is None else args.overlap
    tilings = tile_writer.build_mmrotate_tilings(args.size, overlap, args.scales)
    dataset, splits = read_input_dataset(args)
    classes = tile_writer.sanitize_class_names(dataset.classes or ())
    user_scaling = PixelScaling(args.bands, args.range)
    if scaling := resolve_dataset_scaling(dataset.list_training_images(), user_scaling):
        print_message(f"Pixels: {scaling}.")
    with stage_directory(args.out) as staging_directory:
        for name, files in splits.items():
            scenes = filter_labeled(files) or files
            counts = ObjectCounts(files, dataset.get_split(name).issues)
            tile_count = sum(
                tile_writer.write_tiles(staging_directory / name, scene, tilings, scaling, counts)
                for scene in track_progress(scenes, len(scenes), "Cutting")
            )
            summary = f"{format_count(len(scenes), 'scene')}, {format_count(tile_count, 'tile')}"
            print_message(f"{dataset.format_paths([name])}: {summary}; {counts}")
    print_message(f"Wrote {args.out}, with the classes {format_name_list(classes, 100)}")
