"""The output files of `s2anet predict`. Each is written atomically."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.annotations.formats.dota import write_labels
from s2anet.datasets.images.io import write_image
from s2anet.datasets.images.map_layers import import_pyogrio
from s2anet.datasets.overwrite_checks import check_inputs_not_overwritten, check_output_directory
from s2anet.errors import UserError
from s2anet.evaluation.results.dota_results import write_task1
from s2anet.evaluation.results.map_layers import write_geojson, write_geopackage
from s2anet.evaluation.results.prelabels import write_prelabels
from s2anet.evaluation.results.tables import write_csv, write_json
from s2anet.structures.records import Detections, GroundTruth
from s2anet.utils.console import format_count, format_name_list, print_message
from s2anet.utils.filesystem import stage_directory, write_atomically
from s2anet.visualization.overlay import draw_comparison

# A format key is a file suffix, or one of the two directory formats.
PREVIEW_SUFFIXES = (".png", ".jpg", ".jpeg")
LABEL_SUFFIX = ".txt"
TASK1_DIRECTORY, PRELABEL_DIRECTORY = "task1", "prelabels"

PREVIEW_SIDE = 2048
PREVIEW_SCORE_THR = 0.3  # also the default for pre-labels

Writer = Callable[[Path, Sequence[Detections]], None]


@dataclass(frozen=True)
class OutputFormat:
    """A format of `--out`. To add one, add an entry to `FORMATS`.

    Attributes:
        write: writes the predictions of all images atomically.
        stores_lon_lat: whether it stores the geographic coordinates of georeferenced images.
        is_map_layer: whether an image with an unusable georeference is an error.
    """

    write: Writer
    stores_lon_lat: bool = False
    is_map_layer: bool = False


@dataclass(frozen=True)
class PredictionOutputs:
    """The destinations of a prediction job.

    Attributes:
        format_keys: the format key of each `--out` path.
        show_dir: the directory for a preview of each image.
        label_format: the annotation format of the pre-labels.
    """

    format_keys: dict[Path, str]
    show_dir: Path | None = None
    label_format: str | None = None

    @classmethod
    def from_arguments(
        cls, paths: Sequence[str], show_dir: str | None, label_format: str | None = None
    ) -> "PredictionOutputs":
        """Parse the values of `--out`, `--show-dir` and `--format`."""
        format_keys = {Path(path): _infer_format_key(path) for path in paths}
        if label_format:
            directories = [path for path, key in format_keys.items() if key == TASK1_DIRECTORY]
            if len(directories) != 1:
                raise UserError(
                    f"--format needs exactly one --out directory, got {len(directories)}"
                )
            format_keys[directories[0]] = PRELABEL_DIRECTORY
        return cls(format_keys, Path(show_dir) if show_dir else None, label_format)

    @property
    def has_map_layer(self) -> bool:
        """Whether any output is a map layer."""
        return any(FORMATS[key].is_map_layer for key in self.format_keys.values() if key in FORMATS)

    @property
    def stores_lon_lat(self) -> bool:
        """Whether any output stores geographic coordinates."""
        return any(FORMATS[k].stores_lon_lat for k in self.format_keys.values() if k in FORMATS)

    def check_writable(self, images: Sequence[Path], *other_inputs: str | None) -> None:
        """Raise `UserError` before inference if the results for `images` cannot be written.

        No output may overwrite `images` or `other_inputs`. Output directories are created.
        """
        single_image_paths = self._select_paths(LABEL_SUFFIX, *PREVIEW_SUFFIXES)
        if len(images) > 1 and single_image_paths:
            raise UserError(
                f"--out {single_image_paths[0]} takes one image, got {len(images):,}; "
                "use a directory for DOTA text, and --show-dir for previews"
            )
        for directory in self._select_paths(PRELABEL_DIRECTORY):
            check_output_directory(directory)  # an existing one may contain corrected labels
        if self._select_paths(".gpkg"):
            import_pyogrio()
        directories = self._select_paths(TASK1_DIRECTORY, PRELABEL_DIRECTORY)
        if self.show_dir or directories:
            _check_unique_stems(images)
        if directories:
            _check_task1_names(images)
        inputs = [*images, *other_inputs]
        previews = (path for image in images for path in self._get_preview_paths(image))
        check_inputs_not_overwritten("--out", self.format_keys, inputs)
        check_inputs_not_overwritten("--show-dir", previews, inputs)
        if self.show_dir:
            _check_siblings_not_overwritten(self.show_dir, images)
        parents = {path if path in directories else path.parent for path in self.format_keys}
        for directory in parents | ({self.show_dir} if self.show_dir else set()):
            with stage_directory(directory):
                pass

    def check_classes(self, classes: Sequence[str]) -> None:
        """Raise `UserError` if one of `classes` cannot be part of a Task 1 file name.

        A third-party checkpoint can have arbitrary class names.
        """
        invalid_names = [name for name in classes if set(name) & set("/\\")]
        if invalid_names and self._select_paths(TASK1_DIRECTORY):
            raise UserError(
                f"the class {invalid_names[0]!r} contains a slash, so it cannot name a Task 1 "
                "file; write GeoJSON, JSON or CSV"
            )

    def write_previews(
        self, image: TiledImage, detections: Detections, score_thr: float | None
    ) -> None:
        """Draw the `detections` that reach `score_thr` on `image`, for each requested preview."""
        if paths := self._get_preview_paths(detections.image.path):
            overview, scale = image.read_overview(PREVIEW_SIDE)
            score_thr = PREVIEW_SCORE_THR if score_thr is None else score_thr
            scaled = detections.scale_boxes(scale)
            preview = draw_comparison(overview, None, scaled, detections.classes, score_thr)
            for path in paths:
                with write_atomically(path) as temporary_path:
                    write_image(temporary_path, preview)

    def write_predictions(self, predictions: Sequence[Detections], score_thr: float | None) -> None:
        """Write `predictions` to every output but previews. `score_thr` filters pre-labels."""
        score_thr = PREVIEW_SCORE_THR if score_thr is None else score_thr
        for path, key in self.format_keys.items():
            if key == PRELABEL_DIRECTORY and self.label_format:
                write_prelabels(path, predictions, self.label_format, score_thr)
            elif key not in PREVIEW_SUFFIXES:
                FORMATS[key].write(path, predictions)
            print_message(f"Wrote {path}")
        if self.show_dir:
            print_message(f"Drew {format_count(len(predictions), 'image')} in {self.show_dir}")

    def _select_paths(self, *keys: str) -> list[Path]:
        return [path for path, key in self.format_keys.items() if key in keys]

    def _get_preview_paths(self, image: Path) -> list[Path]:
        in_show_dir = [self.show_dir / f"{image.stem}.png"] if self.show_dir else []
        return self._select_paths(*PREVIEW_SUFFIXES) + in_show_dir


def _infer_format_key(argument: str) -> str:
    path = Path(argument)
    if path.is_dir() or argument.endswith(("/", "\\")) or not path.suffix:
        return TASK1_DIRECTORY
    suffixes = [key for key in (*FORMATS, *PREVIEW_SUFFIXES) if key.startswith(".")]
    if path.suffix.lower() not in suffixes:
        raise UserError(
            f"--out {argument} must end in {', '.join(suffixes)}, "
            "or in / for a directory of DOTA Task 1 files"
        )
    return path.suffix.lower()


def _check_siblings_not_overwritten(show_dir: Path, images: Sequence[Path]) -> None:
    """In an input directory, a file with a preview's name may be another of the user's images."""
    if show_dir.exists() and any(map(show_dir.samefile, {image.parent for image in images})):
        for preview in filter(Path.exists, (show_dir / f"{image.stem}.png" for image in images)):
            raise UserError(f"{preview} would be overwritten; choose another --show-dir")


def _check_unique_stems(images: Sequence[Path]) -> None:
    images_by_stem: dict[str, Path] = {}
    for image in images:
        if images_by_stem.setdefault(image.stem, image) != image:
            raise UserError(
                f"{images_by_stem[image.stem]} and {image} have the same stem, which identifies "
                "an image in Task 1 files and previews; rename one, or write GeoJSON, JSON or CSV"
            )


def _check_task1_names(images: Sequence[Path]) -> None:
    for image in images:
        if image.stem.encode(errors="replace").decode().splitlines() != [image.stem]:
            raise UserError(
                f"a Task 1 file cannot store the name of {str(image)!r}, which is not one line of "
                "UTF-8; rename it, or write GeoJSON, JSON or CSV"
            )


def _write_task1_directory(path: Path, predictions: Sequence[Detections]) -> None:
    detections_by_stem = {detections.image.path.stem: detections for detections in predictions}
    # Remove the files of a previous model, which `s2anet eval` would score too.
    with stage_directory(path, ["Task1_*.txt"]) as staging_directory:
        write_task1(staging_directory, detections_by_stem, predictions[0].classes)


def _write_dota_labels(path: Path, predictions: Sequence[Detections]) -> None:
    detections = predictions[0]
    difficulty = np.zeros(len(detections), dtype=int)
    write_labels(path, GroundTruth(detections.corners, detections.names, difficulty))


def _write_geojson_layers(path: Path, predictions: Sequence[Detections]) -> None:
    """Write pixel coordinates to a separate file, because a GIS would read them as degrees."""
    georeferenced = [detections for detections in predictions if detections.lon_lat is not None]
    pixel_only = [detections for detections in predictions if detections.lon_lat is None]
    pixel_path = path.with_suffix(".pixels.geojson") if georeferenced else path
    with stage_directory(path.parent) as staging_directory:
        for layer_path, layer in (path, georeferenced), (pixel_path, pixel_only):
            if layer:
                write_geojson(staging_directory / layer_path.name, layer)
    if pixel_only:
        names = format_name_list(detections.image.path for detections in pixel_only)
        print_message(f"No georeference in {names}: {pixel_path} is in pixel coordinates", "yellow")


def _make_atomic(write: Writer) -> Writer:
    def write_file(path: Path, predictions: Sequence[Detections]) -> None:
        with write_atomically(path) as temporary_path:
            write(temporary_path, predictions)

    return write_file


FORMATS = {
    ".geojson": OutputFormat(_write_geojson_layers, stores_lon_lat=True, is_map_layer=True),
    ".gpkg": OutputFormat(_make_atomic(write_geopackage), stores_lon_lat=True, is_map_layer=True),
    ".json": OutputFormat(_make_atomic(write_json), stores_lon_lat=True),
    ".csv": OutputFormat(_make_atomic(write_csv), stores_lon_lat=True),
    LABEL_SUFFIX: OutputFormat(_make_atomic(_write_dota_labels)),
    TASK1_DIRECTORY: OutputFormat(_write_task1_directory),
}
