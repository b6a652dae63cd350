"""File system helpers: atomic writes, listing of data directories, and hashing."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from s2anet.errors import UserError
from s2anet.utils import limits

STAGING_PREFIX = ".partial-"  # only a killed process leaves such a directory behind
IGNORE_MARKER = ".s2anet-ignore"  # a directory that contains this file is not listed
SYSTEM_NAME_PATTERN = r"\..*|__MACOSX|@eaDir|lost\+found|work_dirs"
# DOTA and DIOR also ship horizontal boxes, under the same file names as the rotated ones.
HORIZONTAL_LABEL_PATTERN = r".*task2_gt.*|(dota|label).*_hbb|horizontal.*boxes"
IGNORED_NAME_PATTERN = re.compile(f"{SYSTEM_NAME_PATTERN}|{HORIZONTAL_LABEL_PATTERN}", re.I)
HASH_BLOCK_BYTES = 1 << 16


@contextmanager
def stage_directory(directory: Path, stale_patterns: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a temporary directory whose content moves into `directory` if the block succeeds.

    A link in `directory` is replaced, so its target is never modified.

    Args:
        directory: the destination, which is created if necessary.
        outdates: globs of earlier files in `directory` to delete, unless they are replaced.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as name:
            yield (staging_directory := Path(name))
            stale_paths = [
                path
                for pattern in stale_patterns
                for path in directory.glob(pattern)
                if not (staging_directory / path.relative_to(directory)).exists()
            ]
            _move_content(staging_directory, directory)
            for path in stale_paths:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write in {directory}: {error.strerror or error}") from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    if path.is_fifo() or path.parent in (Path("/dev"), Path("/dev/fd")):  # such as /dev/stdout
        yield path
        return
    with stage_directory(path.parent) as staging_directory:
        yield staging_directory / path.name


def _move_content(source: Path, destination: Path) -> None:
    for path in list(source.iterdir()):
        target = destination / path.name
        if path.is_dir() and target.is_dir():
            _move_content(path, target)
        else:
            path.replace(target)


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the sorted subdirectories and files of `directory`, without the ignored ones."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        subdirectories = [
            directory / entry.name
            for entry in entries
            if entry.is_dir()
            and not IGNORED_NAME_PATTERN.fullmatch(entry.name)
            and not os.path.lexists(Path(entry, IGNORE_MARKER))
        ]
        # A broken symlink is listed, so that it is reported. A pipe or a device is not.
        files = [e for e in entries if e.is_file() or (e.is_symlink() and not Path(e).exists())]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    return subdirectories, [directory / entry.name for entry in files if entry.name[0] != "."]


def find_files(roots: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    """Return the files with a lowercase suffix in `suffixes`, at any depth below `roots`.

    A root may itself be a file.
    """
    matches = []
    for root in roots:
        for index, path in enumerate(_iter_files(root, ()) if root.is_dir() else [root]):
            if index == limits.FILES:
                raise UserError(
                    f"{root} holds more than the limit of {limits.FILES:,} files; "
                    "pass a subdirectory"
                )
            if path.suffix.lower() in suffixes:
                matches.append(path)
    return matches


def _iter_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:  # a symlink cycle
        return
    if len(ancestors) > limits.DIRECTORY_DEPTH:
        raise UserError(
            f"{directory} lies more than the limit of {limits.DIRECTORY_DEPTH} directories deep; "
            "move it up"
        )
    subdirectories, files = list_directory(directory)
    yield from files
    for subdirectory in subdirectories:
        yield from _iter_files(subdirectory, (*ancestors, resolved))


def is_valid_file_name(class_name: str) -> bool:
    """Return whether `class_name` can be part of a result file's name.

    The zero-width joiner and non-joiner are allowed, because some scripts need them.
    """
    visible = class_name.replace("\u200c", "").replace("\u200d", "")
    return "/" not in visible and "\\" not in visible and visible.isprintable()


def hash_file(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`."""
    digest = hashlib.sha256()  # hashlib.file_digest needs Python 3.11
    with path.open("rb") as file:
        while block := file.read(HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()
