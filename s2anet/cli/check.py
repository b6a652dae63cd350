"""`s2anet check`: validate a dataset."""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from s2anet.cli import arguments
from s2anet.errors import UserError
from s2anet.utils.console import format_count, print_message

if TYPE_CHECKING:
    from s2anet.datasets.audit.dataset_checks import DatasetAudit

HELP = "Validate a dataset as training would read it, print its statistics, and draw its labels."
DEFAULT_REPORT = Path("work_dirs/check/report.html")
MAX_DEFAULT_WORKERS = 4  # each worker holds one fully decoded image in memory


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet check` to `parser`."""
    arguments.add_dataset_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the full report as JSON")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="draw each image with its labels")
    workers_help = (
        f"processes for a large dataset; default: one per core, up to {MAX_DEFAULT_WORKERS}"
    )
    arguments.add_int_argument(parser, "--workers", workers_help)
    parser.set_defaults(workers=min(MAX_DEFAULT_WORKERS, os.cpu_count() or 1))
    review = parser.add_argument_group("label errors")
    review.add_argument("--model", metavar="CHECKPOINT", help="rank labels that it disagrees with")
    arguments.add_shared_arguments(review, "--config")
    arguments.add_int_argument(review, "--top", "the number of errors to report", default=200)
    review.add_argument(
        "--report", type=Path, metavar="FILE.html", help=f"default: {DEFAULT_REPORT}"
    )


def run(args: Namespace) -> None:
    """Audit the dataset `args.data`, and raise `UserError` if it cannot be trained on."""
    from s2anet.datasets.audit.dataset_checks import audit_dataset
    from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten
    from s2anet.utils.filesystem import write_atomically
    from s2anet.visualization.audit_report import draw_audit, print_audit

    if args.draw and args.data.exists():
        _check_draw_directory(args.draw, args.data if args.data.is_dir() else args.data.parent)
    if (args.report or args.config) and not args.model:
        raise UserError("--report and --config require --model")
    audit = audit_dataset(args.data, **arguments.get_label_kwargs(args, "label_folder", "workers"))
    print_audit(audit)
    print_message("")
    review = {"mistakes": _report_label_errors(args, audit)} if args.model and audit.classes else {}
    if args.json:
        check_inputs_not_overwritten("--json", [args.json], audit.iter_files())
        with write_atomically(args.json) as temporary_path:
            temporary_path.write_text(json.dumps(audit.to_json() | review, indent=2) + "\n")
    if args.draw and audit.splits:
        draw_audit(audit, args.draw)
    if audit.errors:
        errors = format_count(len(audit.errors), "error")
        raise UserError(f"{args.data} cannot be trained on: {errors}")
    warnings = format_count(len(audit.issues), "warning")
    print_message(f"{args.data} can be trained on ({warnings}).", "bold")


def _report_label_errors(args: Namespace, audit: "DatasetAudit") -> list[dict[str, Any]]:
    from s2anet.apis.detector import Detector
    from s2anet.apis.label_review import review_labels
    from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten
    from s2anet.visualization.metric_tables import LABEL_ERROR_KINDS
    from s2anet.visualization.report import write_label_error_report

    report, detector = args.report or DEFAULT_REPORT, Detector(args.model, args.config)
    input_files = [*audit.iter_files(), args.model, args.config]
    check_inputs_not_overwritten("--report", [report], input_files)
    label_errors, scenes = review_labels(detector, audit.scenes, list(audit.classes), args.top)
    inputs = {"data": args.data, "model": args.model}
    write_label_error_report(report, label_errors, scenes, inputs, audit.scaling)
    kinds = [label_error["kind"] for label_error in label_errors]
    counts = (f"{name}: {kinds.count(kind)}" for kind, (name, _) in LABEL_ERROR_KINDS.items())
    print_message(f"Likely label errors ({', '.join(counts)}): {report}")
    return label_errors


def _check_draw_directory(directory: Path, data_root: Path) -> None:
    """Reject a parent of the dataset too: a split's output subdirectory could be its input."""
    from s2anet.datasets.overwrite_checks import isolate_output_directory

    if data_root.resolve().is_relative_to(directory.resolve()):
        raise UserError(f"--draw: {directory} contains input data; choose a new directory")
    isolate_output_directory("--draw", directory, data_root)
