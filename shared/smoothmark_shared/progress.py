"""Messages on standard error, and progress bars, which are shown only on a terminal."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These could inject terminal escape sequences.


def escape_terminal_text(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\ufffd", text)


class PlainConsole(Console):
    """A console that replaces the control characters in every string that it renders."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_terminal_text(text), **options)


console = PlainConsole(stderr=True, highlight=False, soft_wrap=True, markup=False)


@contextmanager
def show_progress(label: str, total: int, get_status: Callable[[], str] = str) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of steps, and refreshes its status from `get_status`."""
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[status]}"))
    is_disabled = not (sys.stderr.isatty() and sys.stdout.isatty())
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, disable=is_disabled) as bar:
        task = bar.add_task(escape(escape_terminal_text(label)), total=total, status=get_status())
        yield lambda steps: bar.update(task, advance=steps, status=get_status())
