"""Translates the datasets and dataloaders of a third-party config."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from s2anet.datasets.annotations.classes import DOTA_CLASSES
from s2anet.datasets.directory_names import ROLES
from s2anet.engine.converters.configs.pipelines import PipelineTranslator
from s2anet.engine.converters.configs.section import Section
from s2anet.engine.converters.model_cards import MMROTATE_TILING, TILE_DIRECTORY_PATTERN
from s2anet.structures.model_card import Settings
from s2anet.structures.tiling_policy import TilingPolicy

WRAPPER_ARGUMENTS = {"RepeatDataset": "times", "ClassBalancedDataset": "oversample_thr"}
TILED_DATASET_PATTERN = re.compile("dota|fair", re.IGNORECASE)
LOAD_IMAGE, LOAD_BOXES = {"type": "s2anet.LoadImage"}, {"type": "s2anet.LoadBoxes"}
PACK = {"type": "PackDetInputs"}
DEFAULT_CLASSES = {"dota": DOTA_CLASSES, "hrsc": ("ship",)}  # by the dataset type's prefix
DEFAULT_MAX_DIFFICULTY = 100  # in mmrotate; it includes every object


@dataclass
class _Dataset:
    settings: Settings  # SceneDataset's arguments, without the pipeline
    transforms: list[Settings]
    wrappers: list[Settings]
    paths: list[str]  # the label path, then the image paths
    root: str | None
    classes: list[str]
    is_tiled: bool


def translate_data(root: Section, lineage: str, model: Settings) -> tuple[Settings, dict[str, str]]:
    """Translate the data of the config `root` of `lineage`, given its translated `model`.

    Returns:
        The data fields of an s2anet config, and the label path of each role.
    """
    is_mmrotate1 = lineage.startswith("mmrotate1")
    loaders, sections = _read_dataloaders(root) if is_mmrotate1 else _read_data_section(root)
    datasets = {role: _translate_dataset(s, lineage, model) for role, s in sections.items() if s}
    if "train" not in datasets:
        root.require_value("train_dataloader" if is_mmrotate1 else "data.train")
    train = datasets["train"]
    test = datasets.get("test") or datasets.get("val") or train
    resize = next((t for t in test.transforms if t["type"] == "Resize"), None)
    tiling = TilingPolicy() if lineage.startswith("authors") else MMROTATE_TILING
    uses_tiles = resize and train.is_tiled and len(set(resize["scale"])) == 1
    if resize and uses_tiles:
        side = resize["scale"][0]
        tiling_section = tiling.section | {"size": side, "overlap": min(200, side // 4)}
        note = f"Images keep their scale, in tiles of {side}; --whole {side} resizes them."
        root.notes.append(note)
    elif resize:
        tiling_section = tiling.with_resize(resize["scale"], resize["keep_ratio"]).section
    else:
        tiling_section = tiling.section

    fields: Settings = {"tiling": tiling_section, "classes": train.classes or None}
    for role in ROLES:
        transforms = datasets[role].transforms if role in datasets else [resize] if resize else []
        transforms = [t for t in transforms if not (uses_tiles and t == resize)]
        pipeline = [LOAD_IMAGE, *[LOAD_BOXES] * (role == "train"), *transforms, PACK]
        dataset: Settings = {"type": "s2anet.SceneDataset", "role": role, "pipeline": pipeline}
        if role == "train":
            dataset |= train.settings
            for wrapper in reversed(train.wrappers):
                dataset = wrapper | {"dataset": dataset}
        fields[f"{role}_dataloader"] = loaders[role] | {"dataset": dataset | {"_delete_": True}}
    paths = [path for source in datasets.values() for path in source.paths]
    if data_root := train.root or _find_common_directory(paths):
        fields["data_root"] = data_root
    return fields, {role: source.paths[0] for role, source in datasets.items() if source.paths}


def _read_dataloaders(root: Section) -> tuple[dict[str, Settings], dict[str, Section]]:
    """Return the dataloader settings and the dataset section of each role, for mmrotate 1.x."""
    loaders, datasets = {}, {}
    for role in ROLES:
        loader = root.read_section(f"{role}_dataloader")
        datasets[role] = loader.read_section("dataset")
        loaders[role] = loader.read_items(*(key for key in loader.values if key != "dataset"))
        if not loaders[role].get("num_workers", 1):
            loaders[role].pop("persistent_workers", None)
        if sampler := loaders[role].pop("batch_sampler", None):
            reason = f"remove the {sampler.get('type')}; all tiles have one size"
            loader.reject_key("batch_sampler", reason)
    return loaders, datasets


def _read_data_section(root: Section) -> tuple[dict[str, Settings], dict[str, Section]]:
    """Return the same as `_read_dataloaders`, from the `data` section of older lineages."""
    data = root.read_section("data")
    worker_count = data.read_value("workers_per_gpu", 2)
    batch_size = data.read_value("samples_per_gpu") or data.read_value("imgs_per_gpu", 2)
    loaders = {}
    for role in ROLES:
        loader = data.read_section(f"{role}_dataloader")
        default_size = batch_size if role == "train" else 1
        loaders[role] = data.read_items("persistent_workers") | {
            "num_workers": loader.read_value("workers_per_gpu", worker_count),
            "batch_size": loader.read_value("samples_per_gpu", default_size),
        }
    return loaders, {role: data.read_section(role) for role in ROLES}


def _translate_dataset(section: Section, lineage: str, model: Settings) -> _Dataset:
    wrappers = []
    while (type_name := section.read_type()) in WRAPPER_ARGUMENTS:
        wrappers.append({"type": type_name, **section.read_items(WRAPPER_ARGUMENTS[type_name])})
        section = section.read_section("dataset")
    if "datasets" in section.values:
        section.reject_key("datasets", "put them in one directory, and list them in splits")
    section.ignore_keys("test_mode", "img_shape", "ann_subdir", "img_subdir", "img_suffix")
    section.ignore_keys("samples_per_gpu", "file_client_args", "backend_args", "ann_type")
    section.expect_values(classwise=False)
    classes = section.read_value("classes")
    classes = classes or section.read_section("metainfo").read_all().get("classes") or ()
    if isinstance(classes, str):
        section.reject_key("classes", "list the names")
    class_names = classes or DEFAULT_CLASSES.get(type_name[:4].lower(), ())
    pipeline = PipelineTranslator(lineage, class_names, model)
    pipeline.add_transforms(section.read_sections("pipeline"))

    is_from_authors = lineage.startswith("authors")
    angle_version = section.read_value("version", "oc")
    threshold = section.read_value("diff_thr", 0 if is_from_authors else DEFAULT_MAX_DIFFICULTY)
    filter_cfg = section.read_section("filter_cfg")
    filter_empty = filter_cfg.read_value("filter_empty_gt", not lineage.startswith("mmrotate1"))
    settings = {
        "fit": "edge" if is_from_authors or angle_version == "le135" else "min_area",
        "train_on_difficult": section.read_value("difficulty", threshold) > 0,
        "keep_empty_tiles": not section.read_value("filter_empty_gt", filter_empty),
    }
    root, prefixes = section.read_value("data_root"), section.read_section("data_prefix").read_all()
    locations = [*map(section.read_value, ("ann_file", "img_prefix")), *prefixes.values()]
    if not all(isinstance(location, str | None) for location in locations):
        section.reject_key("ann_file", "put them in one directory, and list them in splits")
    paths = [str(PurePosixPath(root or "", p)) for p in locations if p and isinstance(p, str)]
    has_tile_path = any(map(TILE_DIRECTORY_PATTERN.search, paths))
    is_tiled = has_tile_path or bool(TILED_DATASET_PATTERN.search(type_name))
    return _Dataset(settings, pipeline.transforms, wrappers, paths, root, list(classes), is_tiled)


def _find_common_directory(paths: list[str]) -> str | None:
    if len({PurePosixPath(path).is_absolute() for path in paths}) != 1:
        return None
    return os.path.commonpath(paths)
