"""Errors and warnings about the files of a dataset."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from s2anet.errors import UserError
from s2anet.utils.console import format_count

# Values of `DatasetIssue.kind`, which the reports of `s2anet check` store.
UNREADABLE_IMAGE = "unreadable image"
CORRUPT_IMAGE = "doubtful image"
NO_IMAGE = "label without image"
NO_LABEL = "image without label"
UNRECOGNIZED_LABELS = "labels not understood"


class FileLocation(NamedTuple):
    """A line number in a file or, for JSON, the number of an item. Both start at 1."""

    number: int
    unit: str = "line"


@dataclass(frozen=True)
class DatasetIssue:
    """An error or a warning about a file.

    Attributes:
        kind: a short category name, by which issues are grouped.
        detail: the message.
        file: the affected file, if there is one.
        location: the position in `file`.
        fatal: whether it is an error, which stops a run.
        dropped_object_count: the number of labeled objects that it excludes.
    """

    kind: str
    detail: str
    file: Path | None
    location: FileLocation | None = None
    fatal: bool = False
    dropped_object_count: int = 0

    def __str__(self) -> str:
        # The detail of an image issue already names the file.
        if self.file is None or self.kind in (UNREADABLE_IMAGE, CORRUPT_IMAGE):
            return self.detail
        location = f", {self.location.unit} {self.location.number}" if self.location else ""
        return f"{self.file}{location}: {self.detail}"


class InvalidFileError(UserError):
    """An error that makes an entire file unusable. `issue` holds it as a fatal `DatasetIssue`."""

    def __init__(self, file: Path, detail: str, line: int | None = None) -> None:
        location = FileLocation(line) if line else None
        self.issue = DatasetIssue("unreadable file", detail, file, location, fatal=True)
        super().__init__(str(self.issue))


def raise_fatal_issues(issues: Iterable[DatasetIssue]) -> None:
    """Raise a `UserError` for the first of `issues` that is fatal, if any is."""
    if fatal := [issue for issue in issues if issue.fatal]:
        hint = f" (s2anet check lists all {format_count(len(fatal), 'error')})" if fatal[1:] else ""
        raise UserError(f"{fatal[0]}{hint}")


def group_by_kind(issues: Iterable[DatasetIssue]) -> dict[str, list[DatasetIssue]]:
    """Group `issues` by their `kind`, in order of first occurrence."""
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.kind].append(issue)
    return groups


def summarize_warnings(issues: Iterable[DatasetIssue]) -> list[str]:
    """Return one line for each kind of non-fatal `issues`, with its count and first example."""
    return [
        f"Warning, {kind} ({len(group):,}): {group[0]}"
        for kind, group in group_by_kind(issue for issue in issues if not issue.fatal).items()
    ]
