"""Reading of a detector's result files, with their names resolved against the ground truth."""

import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from s2anet.datasets.annotations.classes import match_class_name, order_classes, to_dota_name
from s2anet.datasets.images.file_names import get_image_key
from s2anet.errors import UserError
from s2anet.evaluation.results.dota_results import ResultFile, find_results, read_results
from s2anet.structures.records import Detections, GroundTruth
from s2anet.utils.console import format_count, format_name_list


@dataclass(frozen=True)
class Submission:
    """The detections of a set of result files, with `notes` on mismatches with the ground truth."""

    task: int
    detections: dict[str, Detections]  # by ground truth scene name
    classes: Sequence[str]  # the union of the ground truth's and the files' classes
    notes: list[str]


def read_submission(
    source: Path,
    labels: Mapping[str, GroundTruth],
    task: int | None = None,
    encoding: str | None = None,
) -> Submission:
    """Read result files, and resolve their image and class names.

    Args:
        source: a directory, a zip or a single result file.
        labels: the ground truth by scene name.
        task: the DOTA task, by default the lowest that has files. Task 2 can use Task 1's files.
        encoding: the text encoding of the files.
    """
    task, files, notes = _select_task_files(source, task, encoding)
    gt_classes = {name for objects in labels.values() for name in objects.names.tolist()}
    files = [_normalize_class_name(file, gt_classes) for file in files]
    files = _restore_class_names(files, gt_classes)
    detections = _rename_to_scenes(read_results(files), labels)
    unknown = {name: rows for name, rows in detections.items() if name not in labels}
    if unknown and len(unknown) == len(detections):
        raise UserError(
            f"no image that {source} names has labels. "
            f"It names {format_name_list(map(repr, unknown), 3)}; "
            f"the labels are of {format_name_list(map(repr, labels), 3)}"
        )
    if unknown:
        notes.append(
            f"Not scored: {format_count(sum(map(len, unknown.values())), 'detection')} in "
            f"{format_count(len(unknown), 'unknown image')}, without labels: "
            f"{format_name_list(map(repr, unknown))}"
        )
    undetected = [name for name, objects in labels.items() if objects and name not in detections]
    if undetected:
        image_count = format_count(len(undetected), "image")
        notes.append(f"No detections in {image_count} with objects: {format_name_list(undetected)}")
    notes += _describe_missing_results(files, gt_classes)
    classes = order_classes(gt_classes | {file.class_name for file in files})
    return Submission(task, detections, classes, notes)


def _select_task_files(
    source: Path, task: int | None, encoding: str | None
) -> tuple[int, list[ResultFile], list[str]]:
    files = find_results(source, encoding)
    available_tasks = {file.task for file in files}
    notes = []
    if task is None and len(available_tasks) > 1:
        notes.append("Scoring the Task1 files; --task 2 scores the Task2 files beside them.")
    task = task or min(available_tasks)
    if task < min(available_tasks):
        raise UserError(f"--task 1: {source} contains only Task2 files, whose boxes are horizontal")
    if task not in available_tasks:
        return task, files, ["No Task2 files, so scoring the horizontal boxes around Task1's."]
    return task, [file for file in files if file.task == task], notes


def _normalize_class_name(file: ResultFile, classes: Collection[str]) -> ResultFile:
    name = unicodedata.normalize("NFC", file.class_name)  # macOS decomposes file names
    return replace(file, class_name=match_class_name(name, classes) or name)


def _restore_class_names(files: Sequence[ResultFile], classes: set[str]) -> list[ResultFile]:
    """Assign Task1_storage-tank.txt to "storage tank", unless that class has its own file."""
    classes_without_file = classes - {file.class_name for file in files}
    names_by_dota_name = {to_dota_name(name): name for name in sorted(classes_without_file)}

    def resolve_class_name(name: str) -> str:
        return name if name in classes else names_by_dota_name.pop(to_dota_name(name), name)

    return [replace(file, class_name=resolve_class_name(file.class_name)) for file in files]


def _rename_to_scenes(
    detections: dict[str, Detections], labels: Mapping[str, GroundTruth]
) -> dict[str, Detections]:
    """Key `detections` by scene name. Many scripts write images/P0001.png instead of P0001."""
    scenes = {get_image_key(name): name for name in labels}

    renamed: dict[str, Detections] = {}
    for name, rows in detections.items():
        scene = name if name in labels else scenes.get(get_image_key(name), name)
        if renamed.setdefault(scene, rows) is not rows:
            raise UserError(f"the detections name the image {scene!r} in two ways; keep one")
    return renamed


def _describe_missing_results(files: Sequence[ResultFile], gt_classes: set[str]) -> Iterator[str]:
    if missing := order_classes(gt_classes - {file.class_name for file in files}):
        yield f"No result file, so no detections, for: {', '.join(missing)}"
    if empty := order_classes(f.class_name for f in files if not f.text or f.text.isspace()):
        yield f"Empty result file, so no detections, for: {', '.join(empty)}"
