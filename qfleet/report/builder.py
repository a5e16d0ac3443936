"""`qfleet report`, which writes one self-contained HTML page on one run or several."""

import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import jinja2

from qfleet.report.bottleneck import describe_bottleneck
from qfleet.report.health import diagnose_run
from qfleet.report.ranking import build_ranking_table, format_setting, group_runs
from qfleet.report.run_data import StoredRun, read_runs
from qfleet.report.training_panels import create_training_panels
from qfleet_core.errors import UsageError


def write_report(locations: Iterable[str | os.PathLike], output_file: Path) -> list[StoredRun]:
    """Write the report on some runs.

    Args:
        locations: Run directories, or local directories of runs.
        output_file: The HTML file to write.

    Returns:
        The runs in the report.

    Raises:
        UsageError: If a location has no run, or `output_file` is unsuitable or unwritable.
    """
    if output_file.suffix.lower() not in (".html", ".htm") or not output_file.parent.is_dir():
        raise UsageError(
            f"--out should be an .html file in a directory that exists, not {output_file}"
        )
    runs = read_runs(locations)
    page = render_page(runs)
    try:
        output_file.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {output_file}: {error.strerror}") from None
    return runs


def render_page(runs: list[StoredRun]) -> str:
    """Return the HTML of the report. For a single run, this runs episodes of its policy."""
    groups = group_runs(runs)
    panels = create_training_panels(groups)
    if len(runs) == 1:
        from qfleet.report.policy_panels import create_policy_panels  # It imports torch.

        panels += create_policy_panels(runs[0].directory)
    ranking_table = build_ranking_table(groups)
    best_group = groups[0]
    best_row = ranking_table[1]
    config = best_group.runs[0].config
    # Autoescaping keeps users' text, such as names and settings, from being interpreted as HTML.
    template = jinja2.Template(_read_package_file("qfleet.report", "page.html"), autoescape=True)
    return template.render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        subtitle=f"{config['algorithm.name']} on {config['env.id']}",
        best_group=best_group,
        runs=runs,
        summary={
            "Score": best_row.score,
            **({"95% interval": best_row.interval} if best_row.interval != "-" else {}),
            "Time": best_row.duration,
            "Steps": best_row.steps,
            "Restarts": sum(run.status.get("restarts", 0) for run in runs),
        },
        bottleneck=describe_bottleneck(best_group.runs),
        diagnoses=[(run.name, text) for run in runs for text in diagnose_run(run)],
        ranking_table=ranking_table,
        panels=panels,
        settings={key: format_setting(value) for key, value in config.items()},
        plotly_script=_read_package_file("plotly", "package_data/plotly.min.js"),
    )


def _read_package_file(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")
