"""`s2anet predict`: detect objects in image files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from s2anet.cli.arguments import WRITABLE_FORMATS, add_shared_arguments, add_size_argument
from s2anet.utils.console import print_message

HELP = "Detect objects in images of any size, and write a map layer or a table."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet predict` to `parser`."""
    parser.add_argument("checkpoint", help="a .pth file, a published name or an exported model")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="an image file, or a directory")
    parser.add_argument(
        "--out",
        action="append",
        required=True,
        metavar="PATH",
        help="a .geojson, .gpkg, .json or .csv file, or a directory for DOTA Task 1 files; for one "
        "image also a .txt file of DOTA labels, or a .png or .jpg preview. Repeatable",
    )
    parser.add_argument(
        "--format",
        choices=WRITABLE_FORMATS,
        help="write images and pre-labels in this format to the --out directory; "
        "--score-thr then defaults to 0.3",
    )
    add_shared_arguments(parser, "--aoi")
    parser.add_argument("--show-dir", metavar="DIR", help="also draw a preview of each image")
    parser.add_argument(
        "--score-thr", type=float, metavar="S", help="the score threshold; default: the config's"
    )

    tiles = parser.add_argument_group("tiles", "By default, images are tiled as in training.")
    tiles.add_argument("--tile", type=int, metavar="SIZE", help="use tiles of this side, unscaled")
    tiles.add_argument("--overlap", type=int, metavar="PIXELS", help="overlap of adjacent tiles")
    tiles.add_argument("--one-pass", action="store_true", help="disable tiling at any image size")
    add_shared_arguments(tiles, "--scales")

    pixels = parser.add_argument_group("pixels", "Defaults: the checkpoint's, or else the image's.")
    add_shared_arguments(pixels, "--bands", "--range")
    pixels.add_argument("--nodata", type=float, metavar="VALUE", help="value of missing pixels")

    model = parser.add_argument_group("model")
    add_shared_arguments(model, "--config", "--lineage")
    add_size_argument(model, "--resize", "the side to which images were resized in training")
    add_shared_arguments(model, "--device")
    model.add_argument("--half", action="store_true", help="use float16, or bfloat16 on a CPU")
    model.add_argument("--dense", action="store_true", help="run the head on the background too")
    model.add_argument(
        "--batch-size", type=int, metavar="N", help="in tiles; default: 8, or 1 for CPU or ONNX"
    )


def run(args: Namespace) -> None:
    """Run `args.checkpoint` on `args.images`, and write each output in `args.out`."""
    from s2anet.apis.prediction.inputs import find_images
    from s2anet.apis.prediction.options import PredictionOptions
    from s2anet.apis.prediction.outputs import PredictionOutputs
    from s2anet.datasets.images.area_of_interest import AreaOfInterest
    from s2anet.datasets.overwrite_checks import isolate_output_directory
    from s2anet.structures.pixel_scaling import PixelScaling

    pixels = PixelScaling(args.bands, args.range, args.nodata)
    area = AreaOfInterest.from_file(args.aoi) if args.aoi else None
    tiling = args.tile, args.overlap, args.scales, args.one_pass
    options = PredictionOptions(*tiling, pixels, args.score_thr, args.batch_size, area)
    outputs = PredictionOutputs.from_arguments(args.out, args.show_dir, args.format)
    for directory in filter(Path.is_dir, map(Path, args.images)) if args.show_dir else ():
        isolate_output_directory("--show-dir", Path(args.show_dir), directory)
    images = find_images(args.images, outputs.show_dir)
    aoi_file = str(area.layer.file) if area else None
    outputs.check_writable(images, args.checkpoint, args.config, aoi_file)

    # Import torch only now, so that invalid arguments are reported immediately.
    from s2anet.apis.backends.loading import load_backend
    from s2anet.apis.prediction.job import PredictionJob, get_rank_device

    device = args.device or get_rank_device()
    backend = load_backend(
        args.checkpoint, args.config, device, args.lineage, args.resize, args.half, not args.dense
    )
    for note in backend.notes:
        print_message(note)
    PredictionJob(backend, options, outputs).run(images)
