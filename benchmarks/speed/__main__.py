"""Compare the speed of qfleet with other libraries, on the same cores.

Usage: python -m benchmarks.speed [--list | --recorded] [GROUP...]

Each group is recorded in runs/speed/GROUP.json, and runs/speed.svg is drawn from all records.
`make benchmark-install` installs the other libraries.
"""

import sys

from benchmarks.groups import Group, create_parser, enforce_time_limit, select_groups
from benchmarks.speed import inference, latency, replay, scores, training, updates
from benchmarks.speed.report import draw_chart, format_cells, print_table
from benchmarks.speed.results import RECORD_DIRECTORY, create_record, read_records, write_record

# Each module ends with the table of its groups and their worst-case times.
GROUPS = [
    *scores.GROUPS,
    *updates.GROUPS,
    *training.GROUPS,
    *replay.GROUPS,
    *inference.GROUPS,
    *latency.GROUPS,
]


def record_group(group: Group) -> None:
    """Measure `group`, whose function yields rows. Progress goes to stderr."""
    record = create_record()
    with enforce_time_limit(group.name):
        for row in group.function():
            print(f"{group.name}:", " | ".join(format_cells(row)), file=sys.stderr, flush=True)
            record.rows.append(row)
    write_record(group.name, record)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--recorded", action="store_true", help="print and draw the records without measuring"
    )
    selected = select_groups(GROUPS, parser)
    if not parser.parse_args().recorded:
        for group in selected:
            record_group(group)
    print_table(read_records(group.name for group in selected))
    draw_chart(read_records(group.name for group in GROUPS), RECORD_DIRECTORY.with_suffix(".svg"))


if __name__ == "__main__":
    main()
