"""The mmengine dataset, with one sample per tile."""

from s2anet.registry import DATASETS  # isort: skip  (installs the mmcv shim that mmdet needs)

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import shapely
from mmdet.datasets.transforms import CopyPaste
from mmengine.dataset import BaseDataset

from s2anet.compat.shared_fields import get_latest_config
from s2anet.datasets.annotations.classes import map_scene_classes
from s2anet.datasets.directory_names import ROLES
from s2anet.datasets.discovery.counts import NOT_VISIBLE, ObjectCounts
from s2anet.datasets.discovery.dataset_index import DatasetIndex, OptionalStrings
from s2anet.datasets.images.bit_depth import check_bit_depth, resolve_dataset_scaling
from s2anet.datasets.images.io import read_image_size
from s2anet.datasets.loaders.samplers import ObjectSampler
from s2anet.datasets.loaders.tile_store import TileStore
from s2anet.datasets.tiling.tile_cache import CachedScene, fill_tile_cache
from s2anet.datasets.tiling.tile_labels import cut_labels
from s2anet.datasets.transforms.loading import LoadImage, Results
from s2anet.datasets.transforms.mosaic import PatchMosaic
from s2anet.errors import UserError, build_from_section, check_choice
from s2anet.structures.boxes import BoxFit, polygons_to_boxes
from s2anet.structures.headings import snap_headings
from s2anet.structures.model_card import DATASET_INDEX_FIELDS
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.polygons import repair_polygons
from s2anet.structures.records import GroundTruth, Scene, Tile
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.utils.console import format_count


class _DefaultString(str):
    """A default value that `is` distinguishes from an equal argument."""


DEFAULT_DATA_ROOT = _DefaultString("data/DOTA")


@DATASETS.register_module()
class SceneDataset(BaseDataset):
    """The tiles of the scenes in a data directory, one sample per tile.

    `data_root`, `splits`, `label_folder`, `scene_labels`, `encoding`, `tiling`, `classes`, `pixels`
    and `heading` are top-level config fields. s2anet's runner passes them in, the first five as one
    `DatasetIndex`.

    For validation and testing, `metainfo` has what the metric needs to score full scenes: `scenes`,
    `tiles` (the scene and tile of each `img_id`), `heading`, and `pixels` (the `PixelScaling` that
    the images are read with, or None).

    Args:
        role: "train", "val" or "test".
        data_root: The dataset's directory, or the YAML file of a YOLO dataset.
        splits: The split names under "train", "val" and "test", and under "holdout" the fraction
            of the training scenes to validate on if there is no validation split.
        label_folder: The label directory or file to read, where a split has several.
        scene_labels: Directories with the original DOTA labels of pre-tiled scenes.
        tiling: How scenes are cut into tiles, such as `dict(size=1024, overlap=200)` in pixels.
            None uses full images.
        classes: The class names in label order. None uses those in the label files.
        fit: How a labeled quadrilateral becomes a box: "axis", "equal_area", "edge" or "min_area".
            With the first two, an object that a tile's edge truncates keeps its direction.
        train_on_difficult: Whether to train on objects flagged as difficult. Otherwise they are
            background.
        keep_empty_tiles: Whether to train on every tile. By default a scene with objects
            contributes only the tiles that have some, and a scene without contributes all.
        pipeline: The transforms or their configs, usually starting with `LoadImage`.
        indices: The number of leading tiles, or the indices of the tiles, to use. None uses all.
        lazy_init: Whether to defer reading the labels until `full_init`.
        pixels: How 16-bit, float and multi-band images become 8-bit color: "bands", "range" and
            "nodata". By default it is estimated from the training images.
        balance: How strongly `PatchMosaic` equalizes the class frequencies, from 0 (not at all)
            to 1 (fully).
        encoding: The text encoding of label files that are not UTF-8.
        heading: The classes whose heading is trained or scored.
    """

    def __init__(
        self,
        role: str,
        data_root: str | Path | DatasetIndex = DEFAULT_DATA_ROOT,
        splits: Mapping[str, Any] | None = None,
        label_folder: str | None = None,
        scene_labels: OptionalStrings = None,
        tiling: Mapping[str, Any] | None = None,
        classes: Sequence[str] | None = None,
        fit: BoxFit = "axis",
        train_on_difficult: bool = False,
        keep_empty_tiles: bool = False,
        pipeline: Sequence[Any] = (),
        indices: int | Sequence[int] | None = None,
        lazy_init: bool = False,
        pixels: Mapping[str, Any] | None = None,
        balance: float = 0.5,
        encoding: str | None = None,
        heading: Sequence[str] | None = None,
    ) -> None:
        if not 0 <= balance <= 1:
            raise UserError(f"the dataset's balance must be from 0 to 1, got {balance}")
        check_choice("role", role, ROLES)
        check_choice("fit", fit, get_args(BoxFit))
        self.role, self._data_source = role, data_root
        self._index_options: dict[str, Any] = dict(
            splits=splits, label_folder=label_folder, scene_labels=scene_labels, encoding=encoding
        )
        # mmdet's tools build the dataset without passing the top-level fields.
        if data_root is DEFAULT_DATA_ROOT and (cfg := get_latest_config()):
            self._data_source = cfg.get("data_root", data_root)
            for name in set(DATASET_INDEX_FIELDS) - {"data_root"}:
                self._index_options[name] = self._index_options.get(name) or cfg.get(name)
            tiling, classes = tiling or cfg.get("tiling"), classes or cfg.get("classes")
            pixels = pixels or cfg.get("pixels")
        self.tiling = TilingPolicy.from_section(tiling)
        scaling = build_from_section(PixelScaling, pixels, "pixels")
        self.scaling = None if scaling == PixelScaling() else scaling
        self.fit = fit
        self.train_on_difficult = train_on_difficult
        self.keep_empty_tiles = keep_empty_tiles
        self.balance = balance
        self.heading = tuple(heading or ())
        self.summary = ""  # the counts of scenes, tiles and objects, for the log
        self.tile_store: TileStore | None = None  # set by s2anet's runner for training
        super().__init__(
            metainfo={"classes": tuple(classes)} if classes else None,
            pipeline=pipeline,
            indices=indices,
            test_mode=role != "train",
            lazy_init=lazy_init,
        )
        if any(isinstance(transform, CopyPaste) for transform in self.pipeline.transforms):
            raise UserError("CopyPaste needs masks, which oriented labels lack; try PatchMosaic")

    def load_data_list(self) -> list[dict[str, Any]]:
        index = self._open_index()
        scenes = index.get_scenes(self.role)
        if "classes" not in self._metainfo:
            self._metainfo["classes"] = index.discover_classes()
        classes = self._metainfo["classes"]
        scenes = [map_scene_classes(scene, classes, selected=False) for scene in scenes]
        check_bit_depth((file for scene in scenes for file in scene.files), self.scaling)
        untiled = [(scene, scene.image) for scene in scenes if scene.image]
        cached = {s: CachedScene(image, self.tiling, self.scaling, s.area) for s, image in untiled}
        fill_tile_cache(list(cached.values()))

        counts = ObjectCounts(scenes, index.get_issues(self.role))
        tiles = [(s, tile) for s in scenes for tile in self._build_tiles(s, cached.get(s), counts)]
        sizes = f"{format_count(len(scenes), 'scene')}, {format_count(len(tiles), 'tile')}"
        self.summary = f"{self.role}: {sizes}; {counts}"
        if self.test_mode:
            _check_unique_names(scenes)
            self._metainfo |= {"scenes": scenes, "tiles": tiles, "pixels": self.scaling}
            self._metainfo["heading"] = self.heading
        elif not any(tile.objects for _, tile in tiles):
            message = f"no object is left to train on in {index.root}. {self.summary}"
            if counts.dropped[NOT_VISIBLE]:
                message += ". Shrink large objects with tiling.scales"
            raise UserError(message)
        elif self.heading:
            heading_count = self._count_headings([tile.objects for _, tile in tiles])
            self.summary += f"; {heading_count:,} with a heading"
        return [self._build_data_info(img_id, *pair) for img_id, pair in enumerate(tiles)]

    def get_cat_ids(self, idx: int) -> list[int]:
        return self.get_data_info(idx)["labels"].tolist()

    def prepare_data(self, idx: int) -> Results | None:
        return self._apply_transforms(self.pipeline.transforms, idx)

    # The next four members serve the loaders. A docstring would publish them on the API page.

    @property
    def mosaic(self) -> PatchMosaic | None:
        return next((t for t in self.pipeline.transforms if isinstance(t, PatchMosaic)), None)

    @cached_property
    def image_shapes(self) -> np.ndarray:
        # (tiles, 2): the height and width after LoadImage, computed from the file headers.
        tiles = map(self.get_data_info, range(len(self)))
        sizes = [np.multiply(read_image_size(Path(t["img_path"])), t["zoom"]) for t in tiles]
        return np.rint(sizes).astype(int).reshape(-1, 2)[:, ::-1]

    @cached_property
    def object_sampler(self) -> ObjectSampler:
        # It weights each object by its length in a patch, after the expected downsampling.
        tiles = [self.get_data_info(index) for index in range(len(self))]
        mosaic = self.mosaic
        assert mosaic is not None
        lengths = [tile["boxes"][:, 2] / mosaic.shrinking(tile["boxes"][:, 2]) for tile in tiles]
        return ObjectSampler([tile["labels"] for tile in tiles], lengths, self.balance)

    def load_pixels(self, index: int) -> np.ndarray:
        # The (H, W, 3) BGR image of a tile, as the pipeline's first transform loads it.
        return self._load_with_retry(self.pipeline.transforms[:1], index)["img"]

    def _apply_transforms(self, transforms: Sequence[Any], index: int) -> Results | None:
        """Run `transforms` on a tile. A mixing transform's other tiles get the preceding ones."""
        results = self.get_data_info(index)
        for position, transform in enumerate(transforms):
            preceding = transforms[:position]
            if position == 0 and type(transform) is LoadImage and (store := self.tile_store):
                results["read_tile"] = partial(store.read_tile, index % len(self))
            elif isinstance(transform, PatchMosaic):
                results["draw_object"] = partial(self._sample_object, preceding)
            elif hasattr(transform, "get_indexes"):  # mmdet's Mosaic and MixUp
                view = _DatasetView(len(self), partial(self._load_with_retry, preceding))
                mix_indices = np.atleast_1d(transform.get_indexes(view))
                results["mix_results"] = [view[mix_index] for mix_index in mix_indices]
            if (results := transform(results)) is None:
                return None
            results.pop("mix_results", None)
        return results

    def _load_with_retry(self, transforms: Sequence[Any], index: int) -> Results:
        """Load tile `index`, or a random one if a transform such as RandomCrop rejects it."""
        for _ in range(self.max_refetch):
            if (results := self._apply_transforms(transforms, index)) is not None:
                return results
            index = self._rand_another()
        raise UserError(f"the pipeline rejected {self.max_refetch} tiles in a row")

    def _sample_object(self, transforms: Sequence[Any]) -> tuple[Results, int | None]:
        tile_index, object_index = self.object_sampler.sample_object()
        results = self._load_with_retry(transforms, tile_index)
        box_count = len(results["gt_bboxes"])  # the transforms may have dropped some
        return results, object_index % box_count if box_count else None

    def _open_index(self) -> DatasetIndex:
        if isinstance(self._data_source, DatasetIndex):  # the runner has also resolved `pixels`
            return self._data_source
        index = DatasetIndex(self._data_source, **self._index_options)
        images = index.list_training_images()
        self.scaling = resolve_dataset_scaling(images, self.scaling or PixelScaling())
        return index

    def _build_tiles(
        self, scene: Scene, cached: CachedScene | None, counts: ObjectCounts
    ) -> list[Tile]:
        select_trainable = partial(self._select_trainable, counts=counts)
        if cached is None:  # the scene is pre-tiled
            tiles = [replace(t, objects=select_trainable(t.objects)) for t in scene.tiles]
        else:
            objects = select_trainable(scene.objects)
            tiles, is_assigned = [], np.zeros(len(objects), dtype=bool)
            keep_direction = self.fit in ("axis", "equal_area")
            for windows in cached.windows_by_scale:
                by_tile, is_in_tile = cut_labels(cached.tiling, objects, windows, keep_direction)
                is_assigned |= is_in_tile
                tiles += map(Tile, map(cached.get_tile_path, windows), windows, by_tile)
            counts.dropped[NOT_VISIBLE] += int((~is_assigned).sum())

        if self.test_mode or self.keep_empty_tiles or not (scene.objects or scene.dropped):
            return tiles
        counts.events["empty tile", "left out"] += sum(not tile.objects for tile in tiles)
        return [tile for tile in tiles if tile.objects]

    def _select_trainable(self, objects: GroundTruth | None, counts: ObjectCounts) -> GroundTruth:
        if self.test_mode or not objects:  # the metric reads the scene's labels instead
            return GroundTruth()
        polygons, is_repaired, is_degenerate = repair_polygons(objects.polygons, self.fit)
        is_difficult = (objects.difficulty != 0) & (not self.train_on_difficult)
        counts.dropped["difficult"] += int(is_difficult.sum())
        counts.dropped["no area"] += int((is_degenerate & ~is_difficult).sum())
        repaired_count = int((is_repaired & ~is_difficult).sum())
        counts.events["self-intersecting polygon", "repaired"] += repaired_count
        objects = replace(objects, polygons=polygons, has_front=objects.has_front & ~is_repaired)
        return objects[~is_difficult & ~is_degenerate]

    def _count_headings(self, objects_by_tile: Sequence[GroundTruth]) -> int:
        """Count the objects with a heading target. Raise if a `heading` class has none."""
        objects = GroundTruth.join(objects_by_tile)
        counts = Counter(objects.names[objects.has_front].tolist())
        if missing := [name for name in self.heading if not counts[name]]:
            raise UserError(
                f"heading: no untruncated {missing[0]!r} has a label that defines its front. That "
                "requires four corners, a head point, or the rotation of CVAT or Label Studio."
            )
        return sum(counts[name] for name in self.heading)

    def _build_data_info(self, img_id: int, scene: Scene, tile: Tile) -> dict[str, Any]:
        classes = self._metainfo["classes"]
        is_cached = scene.image not in (None, tile.image)  # and therefore already scaled to 8 bits
        boxes = polygons_to_boxes(tile.objects.polygons * tile.zoom, self.fit)
        if self.heading:
            headings = snap_headings(tile.objects.headings, boxes)
            headings = np.where(np.isin(tile.objects.names, self.heading), headings, np.nan)
            boxes = np.column_stack([boxes, headings])
        return {
            "img_id": img_id,
            "img_path": str(tile.image),
            "source": f"{scene.image} at {tile.window[:2]}" if is_cached else str(tile.image),
            "classes": classes,
            "scaling": None if is_cached else self.scaling,
            "zoom": tile.zoom,
            "area": None if self.test_mode else _clip_area_to_tile(scene, tile),
            "boxes": boxes,
            "labels": np.array([classes.index(name) for name in tile.objects.names], np.int64),
        }


@dataclass
class _DatasetView:
    """The `dataset` argument of a mixing transform's `get_indexes`."""

    length: int
    load_item: Callable[[int], Results]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Results:
        return self.load_item(index)


def _clip_area_to_tile(scene: Scene, tile: Tile) -> shapely.Geometry | None:
    """Return the scene's area of interest in tile pixels, or None if it covers the tile."""
    frame = shapely.box(*tile.window.scene_corners.ravel())
    if scene.area is None or scene.area.contains(frame):
        return None
    return shapely.transform(scene.area & frame, tile.window.to_tile)


def _check_unique_names(scenes: Sequence[Scene]) -> None:
    """Raise if two `scenes` share a name, since result files identify a scene by name alone."""
    by_name: dict[str, Scene] = {}
    for scene in scenes:
        if (other := by_name.setdefault(scene.name, scene)) is not scene:
            raise UserError(
                f"{other.files[0]} and {scene.files[0]} have the same name; score their splits "
                "one at a time"
            )
