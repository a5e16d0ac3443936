"""Shows progress: as a live display on a terminal, and as plain lines anywhere else."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from qfleet.metrics.sink import MetricsRecord
from qfleet.system.process_setup import is_process_claimed
from qfleet.utils.text_format import format_duration, format_lost_episodes, format_number

LINE_INTERVAL_SECONDS = 5


class ConsoleSink(logging.Handler):
    """A `MetricsSink` for standard output, which also prints qfleet's log messages.

    Args:
        total_steps: The length of the progress bar.
        quiet: Print nothing.
    """

    def __init__(self, total_steps: int, quiet: bool) -> None:
        super().__init__()
        self._total_steps = total_steps
        # Users' text is never interpreted as markup.
        self._console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=is_process_claimed(),
            redirect_stderr=is_process_claimed(),
        )
        self._next_line_seconds = 0.0

    @contextmanager
    def open_display(self) -> Iterator[None]:
        """Show the live display and qfleet's log messages within this context."""
        logger = logging.getLogger("qfleet")
        with ExitStack() as stack:
            if not self._console.quiet:
                stack.callback(logger.setLevel, logger.level)
                stack.callback(logger.removeHandler, self)
                logger.setLevel(logging.INFO)
                logger.addHandler(self)
            if self._console.is_terminal:
                stack.callback(self._live.stop)
                self._live.update("starting")
                self._live.start(refresh=True)
            yield

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log message."""
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._console.print(prefix + record.getMessage(), soft_wrap=True)

    def write_record(self, record: MetricsRecord) -> None:
        """Refresh the live display, or print a line every `LINE_INTERVAL_SECONDS`."""
        status = record.status
        if self._console.is_terminal:
            self._live.update(self._render_panel(status), refresh=True)
        elif status["seconds"] >= self._next_line_seconds and status["env_steps"]:
            self._next_line_seconds = status["seconds"] + LINE_INTERVAL_SECONDS
            line = " | ".join(f"{name} {text}" for name, text in format_status(status).items())
            self._console.print(line, soft_wrap=True)

    def _render_panel(self, status: dict[str, Any]) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        for name, text in format_status(status).items():
            table.add_row(name, text)
        return Group(ProgressBar(self._total_steps, status["env_steps"], width=60), "", table)


def format_status(status: dict[str, Any]) -> dict[str, str]:
    """Return the main fields of a run's `status` as text, by label."""
    time_text = format_duration(status["seconds"])
    if status.get("activity") in ("evaluating", "saving"):
        time_text += f", {status['activity']}"
    elif status["seconds_left"]:
        time_text += f", {format_duration(status['seconds_left'])} left"
    train_return = format_number(status.get("train_return"))
    eval_return = format_number(status.get("last_eval_return"))
    lost = format_lost_episodes(status.get("last_eval_cut", 0), status.get("last_eval_failed", 0))
    utilization = f"actors {status['actor_busy']:.0%} busy, learner {status['learner_busy']:.0%}"
    fields = {
        "time": time_text,
        "steps": f"{status['env_steps']:,} at {status['steps_per_second']:,.0f}/s",
        "updates": f"{status['updates']:,} at {status['updates_per_second']:,.0f}/s",
        "return": f"{train_return} exploring, {eval_return} greedy{lost}",
        "bottleneck": f"{status['bottleneck']} ({utilization})",
    }
    if "staleness" in status:
        fields["staleness"] = f"{status['staleness']:.0f} updates"
    return fields
