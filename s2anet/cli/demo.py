from argparse import ArgumentParser, Namespace
from pathlib import Path

from s2anet.errors import UserError
from s2anet.utils.console import print_message
from s2anet.utils.filesystem import stage_directory

HELP = "Draw a small synthetic data set, train on it from scratch, score it and show the result."
CONFIG = "s2anet_demo"
SCENES = {"train": 100, "val": 12}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default="work_dirs/demo", help="default: %(default)s"
    )
    parser.add_argument(
        "--map-data", action="store_true", help="only write the tutorial's GeoTIFFs and map layer"
    )


def run(args: Namespace) -> None:
    print_message(
        "This demo's data is synthetic: drawn shapes, far easier than real aerial images.", "bold"
    )
    if args.map_data:
        _write_map_data(args.out)
        return
    from s2anet.datasets.synthetic import write_split
    from s2anet.engine import Runner, load_config

    data, pictures = args.out / "data", args.out / "pictures"
    with stage_directory(data) as drawn:
        for seed, (split, scenes) in enumerate(SCENES.items()):
            write_split(drawn / split, scenes, seed)
        _spare_other_data(data, drawn)
    places = {"data_root": data, "work_dir": args.out, "test_evaluator.show_dir": pictures}
    runner = Runner.from_cfg(load_config(CONFIG, {key: str(at) for key, at in places.items()}))
    runner.train()
    runner.test()
    print_message(f"Open {pictures / 'val_000.png'} to see a held-out synthetic scene.", "bold")


def _write_map_data(out: Path) -> None:
    from s2anet.datasets.overwrite_checks import check_new_folder
    from s2anet.datasets.synthetic import write_map_data

    check_new_folder(out)
    with stage_directory(out) as folder:
        write_map_data(folder)
    print_message(f"Wrote a labelled scene in {out / 'labelled'}, and a new one in {out / 'new'}")


def _spare_other_data(data: Path, drawn: Path) -> None:
    """An earlier demo drew the very same files."""
    from s2anet.datasets.images.io import IMAGE_SUFFIXES
    from s2anet.utils.filesystem import find_files

    for file in find_files([data], (*IMAGE_SUFFIXES, ".txt")):
        own = drawn / file.relative_to(data)
        if not own.exists() or own.read_bytes() != file.read_bytes():
            raise UserError(f"{file} is not the demo's own; choose another --out")
