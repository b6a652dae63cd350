"""Argument types and options that several commands share."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from contextlib import suppress
from pathlib import Path
from typing import Any

from s2anet.engine.converters import LINEAGES
from s2anet.errors import UserError, format_suggestion

# Equal to the limit in structures/tiling_policy.py. Importing that would load OpenCV for --help.
MIN_IMAGE_SIDE = 32
WRITABLE_FORMATS = ("coco", "cvat", "dota", "label-studio", "labelme", "yolo")


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_positive_float(text: str) -> float:
    """Parse `text` as a finite number above 0."""
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a number above 0, got {text!r}")


def parse_image_side(text: str) -> int:
    """Parse `text` as the side of a tile or a resized image, in pixels."""
    if parse_positive_int(text) < MIN_IMAGE_SIDE:
        raise ArgumentTypeError(f"expected at least {MIN_IMAGE_SIDE} pixels, got {text}")
    return int(text)


def _parse_lineage(text: str) -> str:
    if text not in LINEAGES and (hint := format_suggestion(text, LINEAGES)):
        raise ArgumentTypeError(f"unknown lineage {text}.{hint}")
    return text


# The `add_argument` keywords of each argument that several commands have.
SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "config": dict(help="a config file or shipped config name"),
    "--config": dict(help="a config file or shipped config name; default: from the checkpoint"),
    "--cfg-options": dict(
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config fields, as in train_cfg.max_epochs=3 'tiling.scales=[0.5,1]'",
    ),
    "--lineage": dict(
        type=_parse_lineage,
        choices=LINEAGES,
        metavar="NAME",
        help="the implementation that wrote the checkpoint, if it cannot be inferred: %(choices)s",
    ),
    "--device": dict(help="such as cpu or cuda:1; default: a GPU if available"),
    "--data": dict(metavar="DIR", help="the dataset directory; classes are read from its labels"),
    "--classes": dict(nargs="+", metavar="NAME", help="use only these classes"),
    "--encoding": dict(metavar="NAME", help="encoding of labels and class lists; default: UTF-8"),
    "--label-format": dict(choices=("voc", "rsdd"), help="convention of an ambiguous <robndbox>"),
    "--class-field": dict(metavar="NAME", help="the map layer attribute that stores the class"),
    "--aoi": dict(metavar="LAYER", help="use only the area that this map layer covers"),
    "--tile": dict(type=parse_image_side, metavar="SIZE", help="use tiles of this side, unscaled"),
    "--resize": dict(type=parse_image_side, metavar="SIZE", help="resize images to fit this side"),
    "--scales": dict(type=float, nargs="+", metavar="S", help="resampling factors, as in 0.5 1"),
    "--bands": dict(type=int, nargs="+", metavar="I", help="1-based gray band, or R, G, B bands"),
    "--range": dict(
        type=float, nargs=2, metavar=("LOW", "HIGH"), help="the pixel values that map to 0 and 255"
    ),
}


def add_shared_arguments(parser: _ActionsContainer, *names: str) -> None:
    """Add the arguments `names`, which are keys of `SHARED_ARGUMENTS`, to `parser`."""
    for name in names:
        parser.add_argument(name, **SHARED_ARGUMENTS[name])


def add_int_argument(
    parser: _ActionsContainer, flag: str, help: str, default: int | None = None
) -> None:
    """Add the positive integer option `flag` to `parser`. Any `default` is appended to `help`."""
    help += "; default: %(default)s" if default else ""
    parser.add_argument(flag, type=parse_positive_int, default=default, metavar="N", help=help)


def add_size_argument(parser: _ActionsContainer, flag: str, help: str) -> None:
    """Add the option `flag`, an image side in pixels that `help` describes, to `parser`."""
    parser.add_argument(flag, type=parse_image_side, metavar="SIZE", help=help)


def add_label_arguments(parser: ArgumentParser) -> None:
    """Add the options for reading labels to `parser`. `get_label_kwargs` returns their values."""
    group = parser.add_argument_group("labels")
    add_shared_arguments(group, "--encoding", "--label-format", "--class-field", "--aoi")


def get_label_kwargs(args: Namespace, *extra_names: str) -> dict[str, Any]:
    """Return the label options and `extra_names` in `args` as keyword arguments."""
    names = "encoding", "label_format", "class_field", "aoi", *extra_names
    return {name: getattr(args, name) for name in names}


def add_dataset_arguments(parser: ArgumentParser) -> None:
    """Add a positional dataset directory and the options for reading it to `parser`."""
    parser.add_argument("data", type=Path, metavar="DIR", help="a dataset directory in any format")
    parser.add_argument("--label-folder", metavar="NAME", help="the label directory, if ambiguous")
    add_label_arguments(parser)


def get_config_overrides(args: Namespace) -> dict[str, Any]:
    """Return the config fields that `--cfg-options` and `--data` set in `args`."""
    return _parse_cfg_options(args) | ({"data_root": args.data} if args.data else {})


def add_run_arguments(parser: ArgumentParser) -> None:
    """Add the options that `train` and `test` share to `parser`."""
    add_shared_arguments(parser, "--data", "--classes")
    add_label_arguments(parser)
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/<config name>")
    add_shared_arguments(parser, "--lineage", "--cfg-options")
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        help="the job launcher; default: pytorch under torchrun, slurm under srun, else none",
    )
    parser.add_argument("--local_rank", "--local-rank", default="0", help="set by the launcher")


def get_run_kwargs(args: Namespace, *extra_names: str) -> dict[str, Any]:
    """Return the shared options and `extra_names` in `args` as keywords of `train` or `evaluate`.

    Also sets the `LOCAL_RANK` environment variable from `--local-rank`, if it is unset.
    """
    os.environ.setdefault("LOCAL_RANK", args.local_rank)
    names = "data", "classes", "work_dir", "lineage", "launcher", *extra_names
    return get_label_kwargs(args, *names) | {"options": _parse_cfg_options(args)}


def _parse_cfg_options(args: Namespace) -> dict[str, Any]:
    from mmengine.config import DictAction

    parsed = Namespace(options={})
    for option in args.cfg_options:
        if "=" not in option:
            raise UserError(f"--cfg-options takes KEY=VALUE, got {option!r}")
        try:
            DictAction([], "options")(None, parsed, [option])
        except AssertionError as error:
            raise UserError(f"--cfg-options: {error}") from error
        except RecursionError:  # mmengine's parser recurses forever on a value like dict(a=1,b=2)
            raise UserError(
                f"--cfg-options takes numbers, strings and lists of those, got {option!r}. Set "
                "each field of a dict with its own dotted key, or put the value in a config file."
            ) from None
    return dict(parsed.options)
