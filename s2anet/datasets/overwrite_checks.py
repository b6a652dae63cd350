"""Prevents a command from overwriting its inputs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from s2anet.errors import UserError
from s2anet.structures.records import Scene
from s2anet.utils.filesystem import IGNORE_MARKER, STAGING_PREFIX

Paths = Iterable[str | Path | None]


def check_inputs_not_overwritten(option: str, outputs: Paths, inputs: Paths) -> None:
    """Raise a `UserError` that names `option` if one of `outputs` is a file of `inputs`.

    Files are compared by inode, so links and alternative paths are detected.
    """
    if output_by_inode := dict(_iter_inodes(outputs)):
        for inode, path in _iter_inodes(inputs):
            if output := output_by_inode.get(inode):
                alias = "" if output == path else f" ({path})"
                raise UserError(
                    f"{output} is an input{alias}, and would be overwritten; "
                    f"choose another {option}"
                )


def isolate_output_directory(option: str, output_directory: Path, data_root: Path) -> None:
    """If `output_directory` is inside `data_root`, mark it so that dataset discovery skips it.

    Rendered images have the names of their sources, and would otherwise be read as data.

    Raises:
        UserError: `output_directory` has files and no marker. The message names `option`.
    """
    if data_root.resolve() not in output_directory.resolve().parents:
        return
    marker = output_directory / IGNORE_MARKER
    if output_directory.exists() and any(output_directory.iterdir()) and not marker.exists():
        raise UserError(f"{option}: {output_directory} contains input data; name a new directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    marker.touch()


def check_output_directory(output_directory: Path, *inputs: Path) -> None:
    """Raise a `UserError` unless `output_directory` is new or empty, and outside all `inputs`."""
    for path in inputs:
        if output_directory.resolve().is_relative_to(path.resolve()):
            raise UserError(f"refusing to write into the input: name a directory outside {path}")
    has_files = any(not path.name.startswith(STAGING_PREFIX) for path in output_directory.glob("*"))
    if has_files or (output_directory.exists() and not output_directory.is_dir()):
        raise UserError(f"refusing to overwrite {output_directory}: name a new or empty directory")


def iter_scene_files(scenes: Iterable[Scene]) -> Iterator[Path | None]:
    """Yield the image files and the label file (None if unlabeled) of each of `scenes`."""
    for scene in scenes:
        yield from (*scene.files, scene.label_file)


def _iter_inodes(paths: Paths) -> Iterator[tuple[tuple[int, int], Path]]:
    for path in map(Path, filter(None, paths)):
        if path.exists():
            stat = path.stat()
            yield (stat.st_dev, stat.st_ino), path
