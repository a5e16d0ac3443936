"""Reads the manual's pages, and runs their code blocks. docs/contributing.md has the rules."""

import re
import shlex
import subprocess
import sys
from typing import NamedTuple

from qfleet.config.loader import load_config
from tests.support.runs import QFLEET_COMMAND, ROOT

DOCS_DIRECTORY = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]

BLOCK_PATTERN = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
NUMBER_PATTERN = re.compile(r"-?\d+(?:[,.:]\d+)*(?:e-\d+)?")
# Their number depends on the machine's speed.
PROGRESS_LINE_PATTERN = re.compile(r"^time \S+ .*\| bottleneck .*\n", re.MULTILINE)

EXECUTABLE_LANGUAGES = ("sh", "python", "yaml")
OUTPUT_TITLES = ("Output", "Example output")
SHORT_TRAINING = ["runner=local", "steps=3000", "eval.episodes=2"]
SHOWN_WORKING_DIRECTORY = "/home/you"


class CodeBlock(NamedTuple):
    language: str
    title: str
    text: str


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in BLOCK_PATTERN.findall(page.read_text())]


def read_prose(page):
    return BLOCK_PATTERN.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def read_table_names(page_name, heading):
    """Return the code spans in the first column of the tables directly under `heading`."""
    sections = re.split(r"^#+ (.*)\n", read_prose(DOCS_DIRECTORY / page_name), flags=re.MULTILINE)
    section = sections[sections.index(heading) + 1]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(.*?)`", " ".join(first_cells)))


def run_code_block(block, directory, shorten_training):
    """Run, validate or save `block` in `directory`, and return what it printed."""
    if block.language == "sh":
        output = run_shell_lines(block.text, directory, shorten_training)
        return output.replace(str(directory), SHOWN_WORKING_DIRECTORY)
    if block.title:
        (directory / block.title).write_text(block.text)
    elif block.language == "python":
        return run_command([sys.executable, "-c", block.text], directory)
    else:
        (directory / "shown.yaml").write_text(block.text)
        load_config(directory / "shown.yaml")
    return ""


def run_shell_lines(text, directory, shorten_training):
    output = ""
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            directory /= arguments[0]
            continue
        if shorten_training and line.startswith("qfleet train"):
            arguments += SHORT_TRAINING
        command = {"qfleet": QFLEET_COMMAND, "python": [sys.executable]}[program]
        output += run_command([*command, *arguments], directory)
    return output


def run_command(command, directory):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, (command, result.stdout, result.stderr)
    return result.stdout


def is_shown_output(output, block):
    """Return whether `output` is what the output `block` shows."""
    if block.title == "Output":
        return output == block.text
    shown_parts = remove_variable_text(block.text).split("...\n")
    pattern = r"(?:.*\n)*".join(map(re.escape, shown_parts))
    return bool(re.fullmatch(pattern, remove_variable_text(output)))


def remove_variable_text(output):
    return NUMBER_PATTERN.sub("#", PROGRESS_LINE_PATTERN.sub("", output))
