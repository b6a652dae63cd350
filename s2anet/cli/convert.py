"""`s2anet convert`: change the label format of a dataset."""

from argparse import ArgumentParser, Namespace

from s2anet.cli.arguments import WRITABLE_FORMATS
from s2anet.cli.rewriting import add_rewriting_arguments, read_input_dataset
from s2anet.utils.filesystem import stage_directory

HELP = "Write a dataset in another label format, with copies of its images."


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet convert` to `parser`."""
    add_rewriting_arguments(parser)
    parser.add_argument("--to", choices=WRITABLE_FORMATS, required=True, help="the output format")


def run(args: Namespace) -> None:
    """Write the dataset `args.data` to `args.out` in the format `args.to`."""
    from s2anet.datasets.annotations.formats import WRITERS
    from s2anet.datasets.annotations.writing import LabeledImage
    from s2anet.datasets.discovery.counts import ObjectCounts
    from s2anet.datasets.images.io import read_image_size
    from s2anet.utils.console import format_count, print_message

    dataset, splits = read_input_dataset(args)
    keep_class_indices = args.to != "dota" and not args.classes
    classes = dataset.get_declared_classes() if keep_class_indices else dataset.classes or ()
    images = {
        name: [
            LabeledImage(s.name, s.files[0], read_image_size(s.files[0]), s.objects) for s in scenes
        ]
        for name, scenes in splits.items()
    }
    with stage_directory(args.out) as staging_directory:
        WRITERS[args.to](staging_directory, images, classes)
    for name, scenes in splits.items():
        counts = ObjectCounts(scenes, dataset.get_split(name).issues)
        summary = f"{format_count(len(scenes), 'image')}; {counts}"
        print_message(f"{dataset.format_paths([name])}: {summary}")
    if args.to == "dota" and any(" " in name for name in classes):
        print_message("Some class names contain spaces, which other DOTA readers do not expect.")
    print_message(f"Wrote {args.out}")
