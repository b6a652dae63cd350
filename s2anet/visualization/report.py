"""Reports as JSON, and as self-contained HTML pages without scripts."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.records import Scene
from s2anet.utils.console import format_count, print_message
from s2anet.utils.filesystem import write_atomically
from s2anet.version import __version__
from s2anet.visualization import metric_tables
from s2anet.visualization.gallery import CROP_SIZE, crop_errors


def write_json(path: Path, scores: Mapping[str, Any]) -> None:
    """Write `scores` to `path` as indented JSON."""
    with write_atomically(path) as file:
        file.write_text(json.dumps(scores, indent=2) + "\n")


def write_report(
    path: Path,
    scores: Mapping[str, Any],
    scenes: Sequence[Scene],
    sources: Mapping[str, object],
    scaling: PixelScaling | None = None,
) -> None:
    """Write the evaluation report to `path`.

    Args:
        path: the HTML file.
        scores: the result of `analyze_matches`.
        scenes: the scenes to crop the worst errors from.
        sources: the evaluated inputs to list, as in {"labels": directory}.
        scaling: the conversion of high bit depth images to 8 bits.
    """
    errors = scores["worst_errors"]
    _write_page(path, "report.html", errors, scenes, scaling, scores=scores, sources=sources)


def write_label_error_report(
    path: Path,
    label_errors: Sequence[Mapping[str, Any]],
    scenes: Sequence[Scene],
    sources: Mapping[str, object],
    scaling: PixelScaling | None,
) -> None:
    """Write a gallery of `label_errors` from `rank_label_errors`; otherwise like `write_report`."""
    values = {"sources": sources, "kinds": metric_tables.LABEL_ERROR_KINDS}
    _write_page(path, "label_errors.html", label_errors, scenes, scaling, **values)


def _write_page(
    path: Path,
    template_name: str,
    errors: Sequence[Mapping[str, Any]],
    scenes: Sequence[Scene],
    scaling: PixelScaling | None,
    **values: Any,
) -> None:
    crops, gallery_notes = crop_errors(errors, scenes, scaling)
    for note in gallery_notes:
        print_message(note)
    template = _get_environment().get_template(template_name)
    page = template.render(crops=crops, gallery_notes=gallery_notes, **values)
    with write_atomically(path) as file:  # a file name in the page may not be valid Unicode
        file.write_text(page, encoding="utf-8", errors="replace")


@cache
def _get_environment() -> jinja2.Environment:
    """Return the shared environment, which compiles each template once."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("s2anet.visualization"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = metric_tables.format_number
    environment.filters.update(format_bin=metric_tables.format_bin, format_count=format_count)
    environment.globals.update(tables=metric_tables, crop_size=CROP_SIZE, version=__version__)
    return environment
