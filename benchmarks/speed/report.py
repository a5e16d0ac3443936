"""Prints recorded rows as a Markdown table, and draws their chart."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from benchmarks.speed.results import Record, Row, merge_rows
from benchmarks.tables import format_median_and_range, format_number, print_header, print_row

TARGET_MET_COLOR = "#2a7f62"
TARGET_MISSED_COLOR = "#c77d0a"


def format_cells(row: Row) -> list[str]:
    baselines = [
        f"{name} {format_median_and_range(series.values)}" for name, series in row.baselines.items()
    ]
    step_notes = [
        f"{name} {format_number(median(series.env_steps))} steps"
        + (f", {series.miss_count} missed" if series.miss_count else "")
        for name, series in ({"qfleet": row.qfleet} | row.baselines).items()
        if series.env_steps
    ]
    return [
        row.label,
        format_median_and_range(row.qfleet.values),
        "; ".join(baselines),
        "" if row.speedup is None else f"{row.speedup:.2f}×",
        "; ".join(step_notes + row.notes),
    ]


def print_table(records: list[Record]) -> None:
    """Print the rows of `records`, and then each distinct commit, date and CPU."""
    print_header("Measurement", "qfleet", "Baselines", "Speedup over the best", "Notes")
    for row in merge_rows(records):
        print_row(*format_cells(row))
    print()
    for commit, date, cpu in sorted({(r.commit, r.date, r.cpu) for r in records}):
        print(f"Measured at commit {commit} on {date}, on {cpu}.")


def draw_chart(records: list[Record], path: Path) -> None:
    """Draw each speedup that has a target. If there is none, write no file."""
    rows = [row for row in reversed(merge_rows(records)) if row.speedup and row.target_speedup]
    if not rows:
        return
    figure = Figure(figsize=(8, 0.2 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    positions = range(len(rows))
    colors = [
        TARGET_MET_COLOR if row.speedup >= row.target_speedup else TARGET_MISSED_COLOR
        for row in rows
    ]
    axes.barh(positions, [row.speedup - 1 for row in rows], left=1, color=colors)
    axes.plot([row.target_speedup for row in rows], positions, "k|", label="target")
    axes.set_yticks(positions, [row.label.replace("`", "") for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="speedup over the best baseline", ymargin=0.01)
    axes.set_xticks([0.5, 1, 2, 4, 10, 30])
    axes.xaxis.set(major_formatter="{x:g}×", minor_formatter=ticker.NullFormatter())
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
