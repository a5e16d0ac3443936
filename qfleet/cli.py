"""The command line. Each command imports what it needs when it runs, so that `--help` is fast."""

import json
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from qfleet.system.process_setup import claim_process
from qfleet.system.signals import StoppedBySignal
from qfleet.utils.text_format import format_duration, format_number, format_score
from qfleet_core.errors import RunError, UsageError

app = typer.Typer(
    help="Train reinforcement-learning policies with distributed actors and learners.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigSource = Annotated[str, typer.Argument(metavar="PRESET|FILE", help="See `qfleet presets`.")]
Assignments = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings; values are YAML.")
]
RunLocation = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
RunAddress = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or redis://…#ID.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command("train")
def train_policy(
    source: ConfigSource,
    assignments: Assignments = None,
    output_directory: Annotated[
        str | None, typer.Option("--out", help="The run directory; resumed if it exists.")
    ] = None,
) -> None:
    """Train a policy."""
    from qfleet.config.parser import parse_assignments
    from qfleet.trainer.api import train

    try:
        run = train(source, parse_assignments(assignments or []), output_directory)
    except StoppedBySignal as stop:
        raise typer.Exit(128 + stop.signal_number) from None
    counts = (run.eval_episodes, run.eval_cut, run.eval_failed)
    print(
        f"the saved policy's return is {format_score(run.eval_return, run.eval_interval, *counts)}"
    )
    print(
        f"{run.status}: return {format_number(run.eval_return)} after {run.env_steps:,} steps and "
        f"{run.updates:,} updates in {format_duration(run.seconds)}, saved in {run.path}"
    )


@app.command("check")
def check_setup(source: ConfigSource, assignments: Assignments = None) -> None:
    """Check a config and its environment, and print the plan. Does not start Ray."""
    from qfleet.config.loader import load_config
    from qfleet.config.parser import parse_assignments

    config = load_config(source, parse_assignments(assignments or []))
    from qfleet.trainer.dry_run import check_config

    result = check_config(config)
    _print_labeled_lines(result.lines)
    if result.problems:
        raise UsageError("; ".join(result.problems))


@app.command("eval")
def evaluate_policy(
    run: RunLocation,
    assignments: Assignments = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000)] = 100,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    video: Annotated[Path | None, typer.Option(help="Record an episode, as .mp4 or .gif.")] = None,
    record: Annotated[
        str | None, typer.Option(metavar="ID", help="Record episodes as this Minari dataset.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a run's saved policy. env.* and eval.* can be overridden."""
    from qfleet.config.parser import parse_assignments
    from qfleet.evaluation.evaluate import evaluate

    with redirect_stdout(sys.stderr):  # An environment's output must not corrupt the JSON.
        result = evaluate(run, episodes, seed, video, parse_assignments(assignments or []), record)
    if as_json:
        print(json.dumps(result))
        return
    counts = (episodes, result["cut"], result["failed"])
    print(f"mean return {format_score(result['mean_return'], result['interval'], *counts)}")
    _print_labeled_lines((key, format_number(value)) for key, value in result["info"].items())


@app.command("export")
def export_policy(
    run: RunLocation,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample actions, from an input of noise.")
    ] = False,
) -> None:
    """Export a run's best policy as one ONNX file, and verify it."""
    from qfleet.inference.onnx_export import export_onnx

    input_names = export_onnx(run, file, sample)
    print(f"wrote {file}, which agrees with the policy. Inputs: {', '.join(input_names)}")


@app.command("report")
def create_report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Runs, or directories of runs.")
    ],
    output_file: Annotated[Path, typer.Option("--out", metavar="FILE.html")] = Path("report.html"),
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write TensorBoard events.")
    ] = False,
) -> None:
    """Write an HTML report on one run, or a comparison of several."""
    from qfleet.metrics.tensorboard import TensorBoardSink
    from qfleet.report.builder import write_report

    stored_runs = write_report(runs, output_file)
    print(f"wrote {output_file}")
    for run in stored_runs if tensorboard else []:
        is_being_written = (
            run.config.get("metrics.tensorboard") and run.status["status"] == "running"
        )
        if not is_being_written:
            TensorBoardSink(run.directory).close()
        print(f"wrote {run.directory.location}/tensorboard")


@app.command("sweep")
def sweep_settings(
    source: ConfigSource,
    assignments: Assignments = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=[A,B]", help="Repeatable.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each combination.")] = 3,
    output_directory: Annotated[
        str | None, typer.Option("--out", help="The sweep's directory; resumed if it exists.")
    ] = None,
    max_concurrent_trials: Annotated[
        int | None,
        typer.Option("--at-once", min=1, help="Concurrent trials. Default: as many as fit."),
    ] = None,
) -> None:
    """Train every combination of some settings, and rank them."""
    from qfleet.storage.run_directory import resolve_output_directory
    from qfleet.sweep import create_trials, run_trials, summarize_sweep

    location = resolve_output_directory(output_directory, f"sweep-{Path(source).stem}")
    trials = create_trials(source, assignments or [], grid or [], seeds, location)
    print(f"{len(trials)} trials in {location}", flush=True)
    failure_count = 0
    for trial, error in run_trials(trials, max_concurrent_trials):
        failure_count += bool(error)
        print(f"{trial.name}: " + (f"failed. {error}" if error else "done"), flush=True)
    if failure_count == len(trials):
        raise RunError("every trial failed")
    table, report_location = summarize_sweep(trials, location)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True), sep="  ")
    print(f"wrote {report_location}")
    if failure_count:
        raise RunError(f"{failure_count} of {len(trials)} trials failed")


@app.command("status")
def show_status(run: RunAddress, as_json: JsonFlag = False) -> None:
    """Show a run's progress and its processes."""
    from qfleet.control.channel import open_channel
    from qfleet.metrics.console import format_status

    status = open_channel(run).read_status()
    if as_json:
        print(json.dumps(status))
        return
    lines = {"status": status["status"]}
    if "bottleneck" in status:  # The learner has reported.
        lines |= format_status(status)
    for component in status["components"]:
        lines["{role} {index}".format(**component)] = "pid {pid} on {node}".format(**component)
    _print_labeled_lines(lines.items())


@app.command("stop")
def stop_training(run: RunAddress) -> None:
    """Save a run and stop it."""
    from qfleet.control.commands import stop_run

    status = stop_run(run)
    print(f"{status['status']} at step {status['env_steps']:,}")


@app.command("set")
def set_settings(run: RunAddress, assignments: Assignments = None) -> None:
    """Change actors.count, replay.ratio or algorithm.lr during a run."""
    from qfleet.config.parser import parse_assignments
    from qfleet.control.commands import change_settings

    change_settings(run, parse_assignments(assignments or []))


@app.command("presets")
def show_presets() -> None:
    """List the presets."""
    from qfleet.config.presets import list_presets, read_description

    for name, path in list_presets().items():
        print(f"{name:<22}{read_description(path)}")


def _print_labeled_lines(lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        print(f"{label:<13} {text}")


def main() -> None:
    """Run the command line. Exit with 2 after a `UsageError`, and with 1 after a `RunError`."""
    arguments = sys.argv[1:]
    claim_process()
    try:
        app(arguments, prog_name="qfleet")
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
