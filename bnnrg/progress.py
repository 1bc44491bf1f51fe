"""Progress reporting: a bar in a terminal or notebook, and otherwise one log line per minute."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

REFRESH_SECONDS, LOG_INTERVAL_SECONDS = 0.1, 60
NOTEBOOK_BAR_WIDTH = 30


def print_status(message: str) -> None:
    """Print ``message`` verbatim to standard error, above any active progress bar."""
    Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def open_progress_bar(
    name: str, total_count: int, initial_count: int = 0, enabled: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a callback that takes the number of completed items, out of ``total_count``."""
    console = Console(stderr=True)
    if enabled and console.is_jupyter:
        # Rich needs ipywidgets there and warns without it, but every notebook obeys a carriage return.
        def print_bar(completed_count: int) -> None:
            bar = "#" * (NOTEBOOK_BAR_WIDTH * completed_count // max(total_count, 1))
            print(f"\r{name} [{bar:.<{NOTEBOOK_BAR_WIDTH}}] {completed_count}/{total_count}", end="")

        print_bar(initial_count)
        try:
            yield print_bar
        finally:
            print()
        return
    if enabled and console.is_terminal:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn(name, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        # Without a thread that refreshes the bar, workers can be forked.
        with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress_bar:
            task_id = progress_bar.add_task(name, total=total_count, completed=initial_count)
            yield _limit_rate(
                lambda count: progress_bar.update(task_id, completed=count, refresh=True), REFRESH_SECONDS
            )
        return

    def log_progress(completed_count: int) -> None:
        if enabled:
            print_status(f"{name}: {completed_count} of {total_count}")

    yield _limit_rate(log_progress, LOG_INTERVAL_SECONDS)


def _limit_rate(callback: Callable[[int], None], interval_seconds: float) -> Callable[[int], None]:
    """Return a function that calls ``callback`` unless it did so in the last ``interval_seconds``."""
    last_time = time.monotonic()

    def call_if_due(completed_count: int) -> None:
        nonlocal last_time
        if time.monotonic() > last_time + interval_seconds:
            last_time = time.monotonic()
            callback(completed_count)

    return call_if_due
