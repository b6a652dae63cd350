"""The code that `convert` and `split` share. Both read one dataset and write a new one."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from s2anet.cli.arguments import add_dataset_arguments, add_shared_arguments, get_label_kwargs
from s2anet.errors import UserError
from s2anet.utils.console import print_message

if TYPE_CHECKING:
    from s2anet.datasets.discovery.dataset_index import DatasetIndex
    from s2anet.structures.records import Scene


def add_rewriting_arguments(parser: ArgumentParser) -> None:
    """Add the input dataset, the output directory and `--classes` to `parser`."""
    add_dataset_arguments(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty output directory")
    add_shared_arguments(parser, "--classes")


def read_input_dataset(args: Namespace) -> tuple[DatasetIndex, dict[str, list[Scene]]]:
    """Read the dataset `args.data`, after checking that `args.out` is new or empty.

    Returns:
        The dataset's index with its classes resolved, and one scene per image file for each split.
    """
    from s2anet.datasets.annotations import classes
    from s2anet.datasets.discovery.dataset_index import DatasetIndex
    from s2anet.datasets.overwrite_checks import check_output_directory
    from s2anet.structures.issues import raise_fatal_issues

    if args.aoi:
        raise UserError("--aoi: other formats cannot record that an image is partially labeled")
    dataset = DatasetIndex(args.data, **get_label_kwargs(args, "label_folder"))
    check_output_directory(args.out, dataset.root)
    splits = dataset.get_all_splits()
    raise_fatal_issues(dataset.get_all_issues())
    counts = classes.count_class_names(s for split in splits.values() for s in split.files)
    names = classes.find_classes(counts)
    if args.classes:
        names = classes.select_class_names(args.classes, names, "the data")
    dataset.classes = names
    for note in dataset.notes:
        print_message(note)
    return dataset, {
        name: [classes.map_scene_classes(scene, names, selected=True) for scene in split.files]
        for name, split in splits.items()
    }
