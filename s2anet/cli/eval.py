"""`s2anet eval`: score DOTA result files."""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from s2anet.cli.arguments import add_label_arguments, get_label_kwargs
from s2anet.errors import UserError
from s2anet.utils.console import print_message

if TYPE_CHECKING:
    from s2anet.structures.records import Scene

HELP = "Score any detector's DOTA result files, and write a report that explains the score."
DEFAULT_REPORT = Path("work_dirs/eval/report.html")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet eval` to `parser`."""
    parser.add_argument(
        "--labels", metavar="DIR", type=Path, required=True, help="labels of the untiled images"
    )
    parser.add_argument(
        "--detections",
        metavar="DIR|ZIP",
        type=Path,
        required=True,
        help="Task1_<class>.txt or Task2_<class>.txt files",
    )
    add_label_arguments(parser)
    parser.add_argument("--detections-encoding", metavar="NAME", help="default: UTF-8")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the scores as JSON")
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help=f"the HTML report; default: next to --json, or else {DEFAULT_REPORT}",
    )
    parser.add_argument(
        "--images", metavar="DIR", type=Path, help="the report's images; default: next to --labels"
    )
    parser.add_argument(
        "--task",
        type=int,
        choices=(1, 2),
        help="the DOTA task; 2 compares horizontal boxes; default: from the file names",
    )
    parser.add_argument(
        "--count-difficult", action="store_true", help="score difficult objects, as in DOTA 1.5"
    )
    parser.add_argument(
        "--heading",
        nargs="+",
        default=[],
        metavar="CLASS",
        help="also score the headings of these classes; polygons must start at the front",
    )


def run(args: Namespace) -> None:
    """Score `args.detections` against `args.labels`, and write the reports."""
    for option, directory in (("--labels", args.labels), ("--images", args.images)):
        if directory and not directory.is_dir():
            raise UserError(f"{option}: {directory} is not a directory")
    if args.json and args.report and args.json.resolve() == args.report.resolve():
        raise UserError(f"--json and --report are both {args.json}")
    from s2anet.datasets.annotations.classes import select_class_names
    from s2anet.datasets.discovery.evaluation_labels import read_scenes
    from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten
    from s2anet.evaluation.analysis import analyze_matches
    from s2anet.evaluation.heading_accuracy import score_headings
    from s2anet.evaluation.matching import match_detections
    from s2anet.evaluation.submission import read_submission
    from s2anet.visualization.gallery import attach_images
    from s2anet.visualization.metric_tables import print_scores
    from s2anet.visualization.report import write_json, write_report

    scenes = read_scenes(args.labels, **get_label_kwargs(args))
    scenes = attach_images(scenes, args.labels, args.images)
    report = args.report or _select_report_path(args)
    check_inputs_not_overwritten("--json", [args.json], _iter_input_files(args, scenes))
    check_inputs_not_overwritten("--report", [report], _iter_input_files(args, scenes))
    labels = {scene.name: scene.objects for scene in scenes if scene.objects is not None}
    submission = read_submission(args.detections, labels, args.task, args.detections_encoding)
    areas = {scene.name: scene.area for scene in scenes}
    detections = {name: d.within(areas.get(name)) for name, d in submission.detections.items()}
    classes = submission.classes
    matches = match_detections(labels, detections, classes, args.count_difficult, submission.task)
    if not matches.is_counted.any():
        hint = "; all are difficult, see --count-difficult" if len(matches.objects) else ""
        raise UserError(f"the labels in {args.labels} contain no objects to score{hint}")
    if args.heading and submission.task == 2:
        raise UserError("--heading needs Task 1 files, because horizontal boxes have no heading")
    heading_classes = select_class_names(args.heading, classes, "the data", "--heading")
    scores = analyze_matches(matches, submission.notes) | score_headings(matches, heading_classes)

    print_scores(scores)
    if args.json:
        write_json(args.json, scores)
        print_message(f"Wrote {args.json}")
    write_report(report, scores, scenes, {"detections": args.detections, "labels": args.labels})
    print_message(f"Report: {report}")


def _iter_input_files(args: Namespace, scenes: "list[Scene]") -> Iterator[Path | None]:
    from s2anet.datasets.overwrite_checks import iter_scene_files

    yield from (args.detections, *args.detections.rglob("[Tt]ask[12]_*"), *iter_scene_files(scenes))
    yield from args.labels.glob("*.y*ml")


def _select_report_path(args: Namespace) -> Path:
    """Return a writable report path outside the input directories."""
    inputs = [path.resolve() for path in (args.labels, args.detections, args.images) if path]
    paths = [args.json.with_suffix(".html")] if args.json and args.json.suffix == ".json" else []
    for path in (*paths, DEFAULT_REPORT):
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        if os.access(directory, os.W_OK) and not any(map(directory.is_relative_to, inputs)):
            return path
    return Path(tempfile.mkdtemp(prefix="s2anet-"), DEFAULT_REPORT.name)
