"""Reads the ground truth that `s2anet eval` scores result files against."""

from pathlib import Path
from typing import Any

from s2anet.datasets.annotations.classes import count_class_names, find_classes, map_scene_classes
from s2anet.datasets.discovery.dataset_index import DatasetIndex, filter_labeled
from s2anet.errors import UserError
from s2anet.structures.records import Scene
from s2anet.utils.console import print_message


def read_scenes(data_root: Path, **options: Any) -> list[Scene]:
    """Read the labeled scenes in `data_root`, and print which splits were used or skipped.

    The first of these that has objects is read: the test split, the validation split, all splits.
    Only YOLO labels need their images. `options` are passed to `DatasetIndex`.
    """
    index = DatasetIndex(data_root, require_images=False, **options)
    for names in (index.get_split_names("test"), index.get_split_names("val"), list(index.sources)):
        scenes = filter_labeled(index.get_split_scenes(names))
        if any(scene.objects for scene in scenes):
            break
    if not scenes:
        raise UserError(f"found no label files (.txt, .xml or .json) in {data_root}")
    if len(index.sources) > 1:
        index.notes.append(f"Reading the labels of {index.format_paths(names)}.")
    classes = find_classes(count_class_names(scenes))
    scenes = index.prepare_for_evaluation(scenes)
    scenes = [map_scene_classes(scene, classes, selected=False) for scene in scenes]
    for note in index.notes:
        print_message(note)
    return scenes
