"""Output of a dataset audit: console statistics and label overlays."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from s2anet.datasets.audit.dataset_checks import DatasetAudit
from s2anet.datasets.audit.statistics import SizeStatistics
from s2anet.datasets.images.io import read_image, write_image
from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten, iter_scene_files
from s2anet.structures.issues import UNREADABLE_IMAGE, group_by_kind
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.utils.console import format_count, print_message, track_progress
from s2anet.utils.filesystem import write_atomically
from s2anet.visualization.overlay import draw_labels

BAR_LENGTH = 30
MAX_PRINTED_ISSUES = 10  # per issue kind
HISTOGRAM_TITLES = {
    "size": "Size (the square root of the area, in pixels)",
    "aspect": "Aspect (long side over short side)",
    "angle": "Angle (of the long side, in degrees clockwise)",
}


def print_audit(audit: DatasetAudit) -> None:
    """Print the statistics and issues of `audit`."""
    if audit.splits:
        images = format_count(len(audit.scenes), "image")
        objects = format_count(sum(audit.classes.values()), "object")
        classes = format_count(len(audit.classes), "class")
        totals = f"{images}, {objects}, {classes}"
        print_message(f"{audit.root}: format {audit.format}, {totals}", "bold")
    for name, scenes in audit.splits.items():
        title = "all" if name == "." else name
        print_message(f"{title}: {format_count(len(scenes), 'image')}; {audit.counts[name]}")
    for note in audit.notes:
        print_message(note)
    _print_histogram("Classes", audit.classes)
    for key, counts in audit.histograms.items():
        _print_histogram(HISTOGRAM_TITLES[key], counts)
    if audit.sizes:
        _print_sizes(audit.sizes)
    for kind, issues in group_by_kind(audit.issues).items():
        severity, style = ("Error", "bold red") if issues[0].fatal else ("Warning", "bold yellow")
        print_message(f"\n{severity}, {kind} ({len(issues):,})", style)
        for issue in issues[:MAX_PRINTED_ISSUES]:
            print_message(f"  {issue}")
        if len(issues) > MAX_PRINTED_ISSUES:
            print_message(f"  and {len(issues) - MAX_PRINTED_ISSUES:,} more, which --json lists")


def _print_sizes(sizes: SizeStatistics) -> None:
    images = (f"{name} {width} x {height}" for name, (width, height) in sizes.images.items())
    objects = (f"{name} {extent}" for name, extent in sizes.objects.items())
    options = [f"tiling.{key}={value}".replace(" ", "") for key, value in sizes.tiling.items()]
    print_message("\nSizes in pixels, and the recommended tiling", "bold")
    print_message(f"  Images   {', '.join(images)}")
    print_message(f"  Objects  {', '.join(objects)}")
    flags = f": --cfg-options {shlex.join(options)}" if options else ""
    print_message(f"  Tiling   {sizes.reason}{flags}")


def _print_histogram(title: str, counts: Mapping[str, int]) -> None:
    if not any(counts.values()):
        return
    print_message(f"\n{title}", "bold")
    max_count, width = max(counts.values()), max(map(cell_len, counts))
    count_width = len(f"{max_count:,}")
    for name, count in counts.items():
        bar = "#" * math.ceil(BAR_LENGTH * count / max_count)
        print_message(f"  {set_cell_size(name, width)}  {count:>{count_width},}  {bar}".rstrip())


def draw_audit(audit: DatasetAudit, output_directory: Path) -> None:
    """Draw the labels on each readable image of `audit`, into `output_directory`/<split>/."""
    unreadable = {issue.file for issue in audit.errors if issue.kind == UNREADABLE_IMAGE}
    outputs = {
        output_directory / split / f"{scene.name}.png": scene
        for split, scenes in audit.splits.items()
        for scene in scenes
    }
    check_inputs_not_overwritten("--draw", outputs, iter_scene_files(audit.scenes))
    for path, scene in track_progress(outputs.items(), len(outputs), "Drawing"):
        if (image := scene.files[0]) not in unreadable:
            pixels = read_image(image, audit.scaling or PixelScaling())
            with write_atomically(path) as file:
                write_image(file, draw_labels(pixels, scene.objects, list(audit.classes)))
    print_message(f"Drew the labels in {output_directory}")
