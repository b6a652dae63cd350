"""Console output. Text is printed verbatim, never parsed as markup, and only by rank 0."""

import atexit
import os
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress import track
from rich.table import Table
from rich.text import Text

T = TypeVar("T")


def _create_console() -> Console:
    is_rank_zero = os.environ.get("RANK", "0") == "0"
    return Console(markup=False, highlight=False, emoji=False, quiet=not is_rank_zero)


def print_message(message: str, style: str | None = None) -> None:
    """Print `message` without wrapping it, in the rich `style`."""
    clear_status()
    _create_console().print(message, style=style, soft_wrap=True)


class StatusRow:
    """A terminal line that is updated in place.

    Args:
        seconds: the minimum interval between printed lines if there is no terminal.
    """

    live: Live | None = None  # rich allows one live display for each terminal

    def __init__(self, seconds: float) -> None:
        self._interval = seconds
        self._last_print_time = time.monotonic()

    def show(self, text: str, persist: bool = False) -> None:
        """Display `text`. With `keep`, print it as an ordinary line."""
        console = StatusRow.live.console if StatusRow.live else _create_console()
        if console.is_interactive and not persist:
            # No refresh thread, because data workers are forked while the line is displayed.
            live = StatusRow.live = StatusRow.live or Live(
                console=console, auto_refresh=False, transient=True
            )
            live.start()
            live.update(Text(text, no_wrap=True, overflow="crop"), refresh=True)
        elif persist or time.monotonic() - self._last_print_time >= self._interval:
            print_message(text)
            self._last_print_time = time.monotonic()


@atexit.register
def clear_status() -> None:
    """Erase the `StatusRow`, if one is displayed, and restore the cursor."""
    if StatusRow.live:
        StatusRow.live.stop()
        StatusRow.live = None


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `header`, with all columns but the first aligned right."""
    table = Table(*header, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    clear_status()
    _create_console().print(table)


def track_progress(items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """Iterate over the `total` `items` under a progress bar titled `description`."""
    clear_status()
    return track(items, description, total=total, console=_create_console())


def format_count(number: int, noun: str) -> str:
    """Return `number` with the singular or plural of `noun`, as in "1,200 tiles"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=max(0, round(seconds))))


def format_name_list(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, and count the remainder."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix
