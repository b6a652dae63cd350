"""The locations of checkpoints in a work directory."""

from pathlib import Path

LAST_CHECKPOINT_NAME = "last.pth"
BEST_CHECKPOINT_NAME = "best.pth"
ARCHIVE_DIRECTORY_NAME = "earlier"  # holds a numbered directory for each previous run
NEW_RUN_MARKER_NAME = ".new-run"  # exists until the newest run has saved a checkpoint
POINTER_FILE_NAME = "last_checkpoint"  # mmengine writes the last checkpoint's path into it


def find_last_checkpoint(work_dir: Path) -> Path | None:
    """Return the last checkpoint of the newest run in `work_dir`, or None if it has none."""
    if (work_dir / NEW_RUN_MARKER_NAME).exists():
        return None
    pointer = work_dir / POINTER_FILE_NAME  # a killed process can leave it empty
    stored_path = Path(pointer.read_text().strip() if pointer.exists() else "")
    # `stored_path` is absolute, but `work_dir` may have been moved.
    candidates = work_dir / stored_path.name, work_dir / LAST_CHECKPOINT_NAME, stored_path
    return next(filter(Path.is_file, candidates), None)


def is_last_checkpoint(work_dir: Path, checkpoint: Path) -> bool:
    """Return whether `checkpoint` is the last checkpoint of the run in `work_dir`.

    Resuming from any other checkpoint would overwrite that run's checkpoints.
    """
    last = find_last_checkpoint(work_dir)
    paths = filter(Path.is_file, (last, last.with_name(LAST_CHECKPOINT_NAME)) if last else ())
    return checkpoint.is_file() and any(map(checkpoint.samefile, paths))


def find_archived_checkpoint(checkpoint: Path) -> Path | None:
    """Return the newest archived file named like `checkpoint`, if `checkpoint` does not exist."""
    archive = checkpoint.parent / ARCHIVE_DIRECTORY_NAME
    runs = [run for run in archive.glob("*") if run.name.isdecimal()]
    candidates = [run / checkpoint.name for run in sorted(runs, key=lambda run: -int(run.name))]
    return None if checkpoint.exists() else next(filter(Path.is_file, candidates), None)
