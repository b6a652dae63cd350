"""A work directory has one writer and holds one run. Previous runs are archived, never replaced.

A new run creates a marker file when it starts, and archives the previous run just before its first
step. So an error in the new command moves nothing, and it can load files of the previous run.
"""

import copy
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import CheckpointHook
from mmengine.logging import MessageHub
from mmengine.runner import Runner

from s2anet.engine.checkpoints import locations
from s2anet.engine.config.config_files import get_source_files, is_saved_config
from s2anet.errors import UserError
from s2anet.utils.distributed import broadcast_from_rank_zero
from s2anet.utils.filesystem import IGNORE_MARKER, STAGING_PREFIX, write_atomically

LOCK_FILE_NAME = ".lock"
LOCK_SECONDS = 3  # the data workers of a killed run may hold its lock briefly
CHECKPOINT_TEMPLATES = ("epoch_{}.pth", "iter_{}.pth")
CHECKPOINT_NAMES = (locations.LAST_CHECKPOINT_NAME, locations.BEST_CHECKPOINT_NAME)
TRAINING_OUTPUT_NAMES = (locations.POINTER_FILE_NAME, "curves.csv", "curves.png", "first_batch.png")
TEST_OUTPUT_NAMES = ("metrics.json", "report.html", "detections", "Task1.zip")
LOG_DIRECTORY_PATTERN = re.compile(r"\d{8}_\d{6}")


@contextmanager
def lock_work_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory`, or raise `UserError` on every rank.

    Rank 0 locks for all ranks. The operating system releases the lock when the process exits.
    """
    with ExitStack() as stack:
        is_acquired = True
        if is_main_process():
            try:
                stack.enter_context(FileLock(directory / LOCK_FILE_NAME, timeout=LOCK_SECONDS))
            except Timeout:
                is_acquired = False
        if not broadcast_from_rank_zero(is_acquired):
            raise UserError(
                f"another command is writing in {directory}; wait, or choose another --work-dir"
            )
        yield


@contextmanager
def claim_work_directory(runner: Runner) -> Iterator[None]:
    """Lock `runner.work_dir` for training, and mark a new run unless its run is being continued."""
    directory, source = Path(runner.work_dir), runner._load_from
    with lock_work_directory(directory):
        path = Path(source).expanduser() if source else locations.find_last_checkpoint(directory)
        is_continued = runner._resume and path and locations.is_last_checkpoint(directory, path)
        is_new_run = runner.rank == 0 and not (is_continued or runner.owns_work_dir)
        with _mark_new_run(directory) if is_new_run else nullcontext():
            yield


@master_only
def prepare_work_directory(runner: Runner) -> None:
    """Archive the previous run if `runner` starts a new one, and save `runner.cfg`."""
    work_dir, cfg = Path(runner.work_dir).resolve(), copy.deepcopy(runner.cfg)
    inputs = {path.resolve() for path in get_source_files(cfg)}
    config_path = work_dir / Path(cfg.filename or "config.py").name
    # Never overwrite a config that the user wrote.
    while config_path in inputs or (config_path.exists() and not is_saved_config(config_path)):
        config_path = config_path.with_stem(f"{config_path.stem}_as_run")
    hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    templates = [config_path.name, *(hook.filename_tmpl for hook in hooks)]
    directories = {work_dir} | {
        Path(hook.out_dir, Path(runner.work_dir).name).resolve()
        for hook in hooks
        if hook.out_dir not in (None, runner.work_dir)
    }
    is_new_run = (marker := work_dir / locations.NEW_RUN_MARKER_NAME).exists()
    load_from = Path(cfg.get("load_from") or "").expanduser()
    for directory in directories:
        for staging_directory in directory.glob(f"{STAGING_PREFIX}*"):  # from a killed run
            shutil.rmtree(staging_directory, ignore_errors=True)
        if is_new_run and (archive := _archive_run(directory, templates, inputs, runner.timestamp)):
            runner.log_message(f"The earlier run in {directory} is now in {archive}")
            if load_from.parent.resolve() == directory and (archive / load_from.name).is_file():
                cfg.load_from = runner.cfg.load_from = str(archive / load_from.name)
    marker.unlink(missing_ok=True)
    _drop_foreign_best_paths(runner.message_hub, directories, is_new_run)
    if cfg.get("resume"):  # a rerun of the saved config must not return to this checkpoint
        cfg.resume, cfg.load_from = False, None
    with write_atomically(config_path) as file:
        cfg.dump(str(file))


def archive_submission(submission: Path) -> Path | None:
    """Move the file `submission`, if it exists, and return its new path.

    It may have taken hours to compute, so a later test does not replace it.
    """
    if not submission.exists():
        return None
    destination = _find_archive_path(submission.parent, f"{submission.stem}-", ".zip")
    destination.parent.mkdir(exist_ok=True)
    return submission.rename(destination)


@contextmanager
def _mark_new_run(directory: Path) -> Iterator[None]:
    """Create the marker file. An interrupted run keeps it, and a failed run removes it."""
    was_marked = (marker := directory / locations.NEW_RUN_MARKER_NAME).exists()
    marker.touch()
    try:
        yield
    except Exception:
        if not was_marked:
            marker.unlink(missing_ok=True)
        raise


def _archive_run(
    directory: Path, templates: Iterable[str], inputs: Collection[Path], log_name: str
) -> Path | None:
    """Move a run's files, and no others, to a new subdirectory of `directory`.

    Args:
        templates: file names that the new run will write, with {} for a number.
        inputs: files that the new command reads. They are copied instead of moved.
        log_name: the new run's log directory, which stays.

    Returns:
        The subdirectory, or None if `directory` holds no run.
    """
    names = (*templates, *CHECKPOINT_TEMPLATES, *CHECKPOINT_NAMES, *TRAINING_OUTPUT_NAMES)
    alternatives = "|".join(r"\d+".join(map(re.escape, re.split("{.*?}", name))) for name in names)
    pattern = re.compile(rf"(best_.+_)?({alternatives})")
    paths = [path for path in directory.glob("*") if path.name != log_name]
    run_paths = [path for path in paths if pattern.fullmatch(path.name) and path not in inputs]
    if not run_paths:
        return None
    run_paths += [path for path in paths if path not in run_paths and _is_run_output(path)]
    archive = _find_archive_path(directory)
    archive.mkdir(parents=True)
    (archive / IGNORE_MARKER).touch()  # the work directory may be inside the data directory
    for path in run_paths:
        if path in inputs:
            shutil.copyfile(path, archive / path.name)
        else:
            path.rename(archive / path.name)
    # The pointer holds an absolute path, which would name the new run's file.
    if (pointer := archive / locations.POINTER_FILE_NAME).exists():
        pointer.write_text(Path(pointer.read_text().strip()).name)
    return archive


def _find_archive_path(directory: Path, prefix: str = "", suffix: str = "") -> Path:
    """Return the first numbered path that does not exist in the archive of `directory`."""
    archive = directory / locations.ARCHIVE_DIRECTORY_NAME
    paths = (archive / f"{prefix}{n}{suffix}" for n in count(1))
    return next(path for path in paths if not path.exists())


def _is_run_output(path: Path) -> bool:
    if LOG_DIRECTORY_PATTERN.fullmatch(path.name):
        return (path / f"{path.name}.log").exists()
    return path.name in TEST_OUTPUT_NAMES or is_saved_config(path)


def _drop_foreign_best_paths(hub: MessageHub, directories: set[Path], is_new_run: bool) -> None:
    """With `save_best`, mmengine deletes the best checkpoint that a resumed checkpoint names."""
    for key, value in list(hub.runtime_info.items()):
        if (is_new_run and key.startswith(("best_ckpt", "best_score"))) or (
            key.startswith("best_ckpt") and Path(value).parent.resolve() not in directories
        ):
            hub.pop_info(key)
