"""Divides a benchmark into groups that run alone, each within `MAX_GROUP_SECONDS` on 2 cores."""

import argparse
import math
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchmarks.tables import print_header, print_row

MAX_GROUP_SECONDS = 20 * 60


@dataclass(frozen=True)
class Group:
    """A part of a benchmark.

    Attributes:
        name: Selects it on the command line.
        worst_case_seconds: The sum of its runs' time limits, with an allowance for other work.
        function: Measures it.
    """

    name: str
    worst_case_seconds: float
    function: Callable[[], Any]

    def __post_init__(self) -> None:
        if self.worst_case_seconds > MAX_GROUP_SECONDS:
            raise ValueError(
                f"group {self.name} has worst_case_seconds={self.worst_case_seconds}, "
                f"over the limit of {MAX_GROUP_SECONDS}: split it"
            )

    def run_function(self) -> Any:
        with enforce_time_limit(self.name):
            return self.function()


@contextmanager
def enforce_time_limit(name: str) -> Iterator[None]:
    """Exit with an error if the context lasts `MAX_GROUP_SECONDS`."""
    # A run would treat any exception but `KeyboardInterrupt` as a failure of its environment.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(MAX_GROUP_SECONDS)
    try:
        yield
    except KeyboardInterrupt:
        remaining_seconds = signal.alarm(0)
        if remaining_seconds:
            raise
        sys.exit(f"{name} was aborted at the time limit of {MAX_GROUP_SECONDS} seconds")
    finally:
        signal.alarm(0)


def bind_output_directory(function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
    """Return a call of `function(output_directory, *arguments)`, with a new temporary path."""

    def call_function() -> None:
        with tempfile.TemporaryDirectory() as directory:
            function(Path(directory, "run"), *arguments)

    return call_function


def format_group_name(*words: object) -> str:
    """Join `words` in lowercase, with a hyphen for each space or slash."""
    text = "-".join(map(str, words)).lower()
    return text.replace(" ", "-").replace("/", "-").replace(",", "")


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="GROUP",
        help="a group's name, a prefix of it up to a hyphen, or a glob. Default: all groups",
    )
    parser.add_argument(
        "--list", action="store_true", help="print the groups and their worst-case minutes"
    )
    return parser


def select_groups(groups: Sequence[Group], parser: argparse.ArgumentParser) -> list[Group]:
    """Return the groups that the command line selects. With `--list`, print them and exit."""
    arguments = parser.parse_args()
    selected = {}
    for pattern in arguments.patterns or ["*"]:
        matches = {
            group.name: group
            for group in groups
            if fnmatchcase(group.name, pattern) or fnmatchcase(group.name, f"{pattern}-*")
        }
        if not matches:
            parser.error(f"no group matches {pattern!r}; --list prints their names")
        selected |= matches
    if arguments.list:
        print_header("Group", "Worst-case minutes")
        for group in selected.values():
            print_row(group.name, math.ceil(group.worst_case_seconds / 60))
        parser.exit()
    return list(selected.values())


def run_groups(groups: Sequence[Group], description: str, header: Sequence[str] = ()) -> None:
    """Run the groups that the command line selects, after the `header` of their table."""
    selected = select_groups(groups, create_parser(description))
    if header:
        print_header(*header)
    for group in selected:
        group.run_function()
