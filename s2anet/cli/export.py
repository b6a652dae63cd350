"""`s2anet export`: export a checkpoint for deployment."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from s2anet.cli.arguments import add_shared_arguments
from s2anet.errors import UserError
from s2anet.utils.console import format_count, print_message

HELP = "Export a checkpoint to ONNX or OpenVINO, and check the result against PyTorch."
SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "pt2": ".pt2"}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet export` to `parser`."""
    parser.add_argument("checkpoint", help="from s2anet, the authors' code or mmrotate")
    parser.add_argument("file", type=Path, help=".onnx, .xml (OpenVINO) or .pt2 (torch.export)")
    parser.add_argument("--format", choices=SUFFIXES, help="default: from the file suffix")
    parser.add_argument(
        "--nms", action="store_true", help="add NMS: output one image's boxes, scores and labels"
    )
    parser.add_argument("--int8", action="store_true", help="quantize an OpenVINO model to 8 bits")
    parser.add_argument("--data", type=Path, metavar="DIR", help="images to calibrate --int8 on")
    add_shared_arguments(parser, "--encoding", "--config", "--lineage")
    add_shared_arguments(parser.add_mutually_exclusive_group(), "--tile", "--resize")


def run(args: Namespace) -> None:
    """Export `args.checkpoint` to `args.file`, and print its agreement with PyTorch."""
    _check_arguments(args)
    path = args.file
    from s2anet.apis.backends.pytorch import TorchBackend
    from s2anet.apis.export.exporter import check_export_dependencies, export_model
    from s2anet.apis.export.quantization import sample_calibration_tiles
    from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten

    output_paths = [path, path.with_suffix(".bin")] if path.suffix == ".xml" else [path]
    check_inputs_not_overwritten("output file", output_paths, [args.checkpoint, args.config])
    check_export_dependencies(path, args.int8)
    backend = TorchBackend.load(
        args.checkpoint, args.config, "cpu", args.lineage, args.tile, args.resize
    )
    for note in backend.notes:
        print_message(note)
    tiles = sample_calibration_tiles(args.data, backend.card, args.encoding) if args.int8 else []
    note = f" It is then calibrated on {format_count(len(tiles), 'tile')}." if tiles else ""
    print_message(f"Tracing the model, which takes about a minute.{note}")
    agreement = export_model(backend, path, args.nms, tiles)
    print_message(f"Wrote {' and '.join(map(str, output_paths))}. Against PyTorch: {agreement}.")


def _check_arguments(args: Namespace) -> None:
    path = args.file
    valid_suffixes = [SUFFIXES[args.format]] if args.format else list(SUFFIXES.values())
    if path.suffix.lower() not in valid_suffixes or path.suffix.lower() == ".xml" != path.suffix:
        raise UserError(f"the output file must end in {' or '.join(valid_suffixes)}, got {path}")
    if args.int8 and path.suffix != ".xml":
        raise UserError("--int8 requires --format openvino")
    if args.int8 != bool(args.data):
        raise UserError("--int8 and --data require each other: the images are for calibration")
