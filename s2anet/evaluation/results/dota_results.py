"""DOTA result files: one file per class, one line per detection."""

import re
import zipfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from s2anet.datasets.annotations.classes import to_dota_server_names
from s2anet.datasets.annotations.formats.dota import format_corners
from s2anet.datasets.documents import check_encoding, decode_text
from s2anet.errors import UserError
from s2anet.evaluation.matching import group_indices
from s2anet.structures.boxes import polygons_to_boxes
from s2anet.structures.polygons import bounds_to_polygons
from s2anet.structures.records import Detections
from s2anet.utils import limits
from s2anet.utils.console import format_name_list
from s2anet.utils.filesystem import is_valid_file_name

FILE_NAME_PATTERN = re.compile(r"Task(?P<task>[12])_(?P<name>.+)\.txt", re.IGNORECASE)
LINE_FORMATS = {1: "image score x1 y1 x2 y2 x3 y3 x4 y4", 2: "image score xmin ymin xmax ymax"}
NONBLANK_LINE_PATTERN = re.compile(r"\S[^\r\n]*")
# zipfile cannot limit the decompressed size of the other compression methods.
SUPPORTED_COMPRESSIONS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
ZIP_UTF8_FLAG = 0x800


@dataclass(frozen=True)
class ResultFile:
    """The decoded text of one class's result file."""

    task: int
    class_name: str
    path: Path  # for error messages
    text: str


class _FileEntry(NamedTuple):
    """The name and size of a file in a directory or a zip."""

    name: str
    size: int


def find_results(source: Path, encoding: str | None = None) -> list[ResultFile]:
    """Load the result files of `source`, decoded with `encoding`.

    `source` is a single file, or a directory or zip whose shallowest result files are used.
    """
    check_encoding(encoding)
    if not source.exists():
        raise UserError(f"the detections {source} do not exist")
    if source.is_dir():
        files = _read_directory(source, source.rglob("*_*"), encoding)
    elif FILE_NAME_PATTERN.fullmatch(source.name):
        files = _read_directory(source.parent, [source], encoding)
    else:
        files = _read_zip(source, encoding)
    if not files:
        raise UserError(f"found no Task1_<class>.txt or Task2_<class>.txt in {source}")
    return files


def _read_directory(root: Path, paths: Iterable[Path], encoding: str | None) -> list[ResultFile]:
    paths = (path for path in paths if FILE_NAME_PATTERN.fullmatch(path.name))
    entries = [_FileEntry(path.relative_to(root).as_posix(), path.stat().st_size) for path in paths]
    selected = _select_files(root, entries)
    return _read_files(root, selected, lambda file: (root / file.name).read_bytes(), encoding)


def _read_zip(path: Path, encoding: str | None) -> list[ResultFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [_FileEntry(_decode_member_name(m), m.file_size) for m in archive.infolist()]
            members = dict(zip(entries, archive.infolist(), strict=True))
            selected = _select_files(path, entries)
            total_size = sum(file.size for file in selected.values())
            if total_size > max(limits.ZIP_RATIO * path.stat().st_size, limits.SMALL_ZIP_BYTES):
                raise UserError(
                    f"{path} unpacks to {total_size // limits.MB:,} MB, over the limit of "
                    f"{limits.ZIP_RATIO} times its size; if that is expected, unpack it first"
                )
            if {members[file].compress_type for file in selected.values()} - SUPPORTED_COMPRESSIONS:
                raise UserError(f"{path} is not compressed with Deflate; unpack it first")

            def read_member(file: _FileEntry) -> bytes:
                # Without a size, read() would decompress past the size that the zip declares.
                return archive.open(members[file]).read(file.size + 1)

            return _read_files(path, selected, read_member, encoding)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        advice = "Expected a directory or a zip of Task1_<class>.txt files"
        raise UserError(f"cannot read {path}: {error}. {advice}") from None


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Decode the name. macOS and Linux omit the UTF-8 flag, and Windows writes backslashes."""
    name = member.filename.replace("\\", "/")
    if member.flag_bits & ZIP_UTF8_FLAG:
        return name
    try:
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def _select_files(source: Path, entries: Iterable[_FileEntry]) -> dict[tuple[int, str], _FileEntry]:
    """Return the shallowest of `entries` by task and class name."""
    by_class = defaultdict(list)
    for file in sorted(entries):
        if name_match := FILE_NAME_PATTERN.fullmatch(PurePosixPath(file.name).name):
            by_class[file.name.count("/"), int(name_match["task"]), name_match["name"]].append(file)
    min_depth = min((depth for depth, _, _ in by_class), default=0)
    selected = {}
    for (depth, task, class_name), files in by_class.items():
        if depth > min_depth:
            continue
        names = [file.name for file in files]
        if len(names) > 1:
            raise UserError(f"{source} has more than one run's files: {format_name_list(names)}")
        if not is_valid_file_name(class_name):
            raise UserError(f"{names[0]!r} in {source} contains a slash or an invisible character")
        selected[task, class_name] = files[0]
    return selected


def _read_files(
    source: Path,
    selected: Mapping[tuple[int, str], _FileEntry],
    read_bytes: Callable[[_FileEntry], bytes],
    encoding: str | None,
) -> list[ResultFile]:
    if len(selected) > limits.RESULT_FILES:
        raise UserError(
            f"{source} contains more than the limit of {limits.RESULT_FILES:,} result files; "
            "write one for each class, not for each image"
        )
    if sum(file.size for file in selected.values()) > limits.RESULT_BYTES:
        raise UserError(
            f"the results in {source} are larger than the limit of "
            f"{limits.RESULT_BYTES // limits.MB:,} MB; drop the lowest scores"
        )
    files = []
    for key, file in selected.items():
        text = decode_text(source / file.name, read_bytes(file), encoding, "--detections-encoding")
        files.append(ResultFile(*key, source / file.name, text))
    return files


def read_results(files: Sequence[ResultFile]) -> dict[str, Detections]:
    """Parse `files` into detections by image name. Task 2 boxes become polygons."""
    image_ids: dict[str, int] = {}
    tables = [_parse_file(file, image_ids) for file in files]
    labels = np.repeat(np.arange(len(files)), [len(table[0]) for table in tables])
    images, scores, polygons = map(np.concatenate, zip(*tables, strict=True))
    del tables
    with np.errstate(all="ignore"):  # evaluation accepts corners of any magnitude
        boxes = polygons_to_boxes(polygons)
    classes = tuple(file.class_name for file in files)
    detections = Detections(boxes, scores, labels, classes, quads=polygons)
    groups = group_indices(images, len(image_ids))
    return {image: detections[groups[image_id]] for image, image_id in image_ids.items()}


def _parse_file(file: ResultFile, image_ids: dict[str, int]) -> tuple[np.ndarray, ...]:
    """Return each line's image id, score and corners. New images are added to `image_ids`."""

    def build_line_error(row: int, reason: str) -> UserError:
        line = next(islice(NONBLANK_LINE_PATTERN.finditer(file.text), row, None))
        line_number = 1 + max(file.text.count(end, 0, line.start()) for end in "\r\n")
        return UserError(
            f"{file.path}, line {line_number}: {reason[:120]}. "
            f"Expected '{LINE_FORMATS[file.task]}', got {line[0][:120]!r}"
        )

    value_count = LINE_FORMATS[file.task].count(" ")
    indices, flat_values = array("q"), array("d")
    for row, line in enumerate(NONBLANK_LINE_PATTERN.finditer(file.text)):
        image, *fields = line[0].rsplit(None, value_count)  # the image's name may contain spaces
        if len(fields) < value_count:
            raise build_line_error(row, f"it has {len(fields) + 1} fields, not {value_count + 1}")
        try:
            flat_values.extend(map(float, fields))
        except ValueError as error:
            raise build_line_error(row, str(error)) from None
        indices.append(image_ids.setdefault(image, len(image_ids)))

    images = np.asarray(indices)
    values = np.reshape(flat_values, (-1, value_count))
    if (nonfinite := ~np.isfinite(values).all(axis=1)).any():
        raise build_line_error(int(nonfinite.argmax()), "it contains a number that is not finite")
    scores, corners = values[:, 0], values[:, 1:]
    if file.task == 1:
        return images, scores, corners.reshape(-1, 4, 2)
    if (inverted := (corners[:, 2:] < corners[:, :2]).any(axis=1)).any():
        raise build_line_error(int(inverted.argmax()), "a maximum is below its minimum")
    return images, scores, bounds_to_polygons(corners)


def write_task1(
    directory: Path, detections: Mapping[str, Detections], classes: Sequence[str]
) -> list[Path]:
    """Replace the Task 1 files in `directory`, and return their paths.

    Each of `classes` gets a file, even if `detections`, keyed by scene name, has none of it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for stale_path in directory.glob("Task1_*.txt"):
        stale_path.unlink()
    paths = [directory / f"Task1_{name}.txt" for name in to_dota_server_names(classes)]
    for name, path in zip(classes, paths, strict=True):
        with path.open("w", encoding="utf-8", newline="\n") as file:
            for scene, scene_detections in detections.items():
                rows = scene_detections[scene_detections.names == name]
                for score, polygon in zip(rows.scores, rows.corners, strict=True):
                    # Nine digits distinguish all float32 scores; fewer would create ties.
                    file.write(f"{scene} {score:.9g} {format_corners(polygon)}\n")
    return paths


def write_submission(path: Path, task1_files: Iterable[Path]) -> None:
    """Write `task1_files` to `path`, as the flat zip that the DOTA server accepts."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in task1_files:
            archive.write(file, file.name)
