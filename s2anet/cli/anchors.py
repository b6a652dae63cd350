"""`s2anet anchors`: visualize feature alignment."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from s2anet.cli.arguments import add_int_argument, add_shared_arguments
from s2anet.errors import UserError
from s2anet.utils.console import format_count, print_message

HELP = "Draw the refined anchors and AlignConv sampling points of an image's detections."
MAX_SIDE = 2048


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet anchors` to `parser`."""
    parser.add_argument("checkpoint", help="a .pth file, or a name from s2anet models")
    parser.add_argument("image", type=Path, help=f"a file, center-cropped to {MAX_SIDE} pixels")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.png", help="output image")
    add_int_argument(parser, "--objects", "the detections to draw", default=12)
    add_shared_arguments(parser, "--config", "--lineage")


def run(args: Namespace) -> None:
    """Draw the alignments of the best detections in `args.image` to `args.out`."""
    if args.out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--out must end in .png or .jpg, got {args.out}")
    from s2anet.apis.backends.pytorch import TorchBackend
    from s2anet.apis.inspection import compute_alignments
    from s2anet.apis.prediction.options import PredictionOptions
    from s2anet.apis.prediction.tiled_image import TiledImage
    from s2anet.datasets.images.io import write_image
    from s2anet.datasets.images.routing import open_raster
    from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten
    from s2anet.structures.windows import Window
    from s2anet.utils.filesystem import write_atomically
    from s2anet.visualization.alignment import draw_alignments

    check_inputs_not_overwritten("--out", [args.out], [args.image])
    backend = TorchBackend.load(args.checkpoint, args.config, "cpu", args.lineage)
    with open_raster(args.image) as raster:
        tiled_image = TiledImage.from_raster(raster, backend.card, PredictionOptions())
        width, height = min(raster.width, MAX_SIDE), min(raster.height, MAX_SIDE)
        crop = Window((raster.width - width) // 2, (raster.height - height) // 2, width, height)
        pixels = tiled_image.read_window(crop)
    image = None if pixels is None else tiled_image.policy.resize_tile(pixels)
    if image is None or not (results := compute_alignments(backend, image, args.objects)):
        raise UserError(f"the model detects no objects in {args.image}: nothing to draw")
    with write_atomically(args.out) as temporary_path:
        write_image(temporary_path, draw_alignments(image, results))
    print_message(f"Drew {format_count(len(results), 'object')} in {args.out}")
