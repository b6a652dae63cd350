"""Counts the objects that were read, kept and dropped."""

from collections import Counter
from collections.abc import Iterable, Sequence

from s2anet.structures.issues import NO_IMAGE, NO_LABEL, DatasetIssue
from s2anet.structures.records import Scene
from s2anet.utils.console import format_count

NOT_VISIBLE = "no tile shows enough"


class ObjectCounts:
    """Totals that start from the `scenes` and `issues` of a split. Later stages add to them.

    Attributes:
        total: The number of objects in the label files.
        dropped: The number of dropped objects, by reason.
        events: Other counts, by noun and outcome, such as ("empty tile", "left out").
    """

    def __init__(self, scenes: Iterable[Scene], issues: Sequence[DatasetIssue]) -> None:
        self.total = sum(issue.dropped_object_count for issue in issues if issue.kind == NO_IMAGE)
        self.dropped = Counter({NO_IMAGE: self.total})
        for scene in scenes:
            self.dropped.update(scene.dropped)
            self.total += len(scene.objects or ()) + sum(scene.dropped.values())
        unlabeled_count = sum(issue.kind == NO_LABEL for issue in issues)
        self.events = Counter({("image", "without label"): unlabeled_count})

    def __str__(self) -> str:
        dropped = self.dropped.total()
        text = f"{format_count(self.total, 'object')} read, {self.total - dropped:,} kept, "
        text += f"{dropped:,} dropped"
        if reasons := [f"{reason}: {count:,}" for reason, count in self.dropped.items() if count]:
            text += f" ({', '.join(reasons)})"
        for (noun, outcome), count in self.events.items():
            if count:
                text += f"; {format_count(count, noun)} {outcome}"
        return text
