"""Reproduce published results.

Usage: python -m benchmarks.reproduce [--list] [GROUP...]

Runs and results are cached in runs/results, so an interrupted command continues where it stopped.
Once all groups of a reproduction have results, its table is printed and its NAME.svg is drawn.
"""

from types import ModuleType

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.groups import create_parser, select_groups
from benchmarks.reproduce import cliffwalk, deep_sea, minatar_dqn, overestimation, rainbow, zoo
from benchmarks.reproduce.jobs import RESULT_DIRECTORY, create_group

# Each has `JOBS_BY_GROUP`, `SECONDS_PER_JOB` and `report_results(figure)`.
REPRODUCTIONS = [rainbow, overestimation, cliffwalk, deep_sea, minatar_dqn, zoo]


def report_reproduction(module: ModuleType) -> None:
    name = module.__name__.rpartition(".")[2]
    missing_groups = [
        group_name
        for group_name, jobs in module.JOBS_BY_GROUP.items()
        if not all(job.result_path.exists() for job in jobs)
    ]
    if missing_groups:
        print(f"\n{name} still needs these groups: {' '.join(missing_groups)}", flush=True)
        return
    print(f"\n{name}\n")
    with rc_context({"svg.fonttype": "none", "font.size": 9, "legend.frameon": False}):
        figure = Figure(figsize=(8, 3), layout="constrained")
        module.report_results(figure)
        figure.savefig(RESULT_DIRECTORY / f"{name}.svg", metadata={"Date": None})


def main() -> None:
    groups = [
        create_group(name, jobs, module.SECONDS_PER_JOB)
        for module in REPRODUCTIONS
        for name, jobs in module.JOBS_BY_GROUP.items()
    ]
    selected = select_groups(groups, create_parser(__doc__))
    for module in REPRODUCTIONS:
        if module_groups := [group for group in selected if group.name in module.JOBS_BY_GROUP]:
            for group in module_groups:
                group.run_function()
            report_reproduction(module)


if __name__ == "__main__":
    main()
