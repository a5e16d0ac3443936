"""Checks the manual against the product: its code, links, field tables and built site."""

import html
import inspect
import json
import re
import shutil
import sys

import gymnasium
import numpy as np
import pytest

import qfleet
from qfleet.config.flattening import SECTIONS
from qfleet.metrics.prometheus import COMPONENT_METRICS, RUN_METRICS
from qfleet_core.algorithms.base import Policy, Updater
from tests.support import manual
from tests.support.runs import ROOT, read_json, read_metric_lines, run_training

EXECUTABLE_PAGES = [
    page
    for page in manual.PAGES
    if any(block.language in manual.EXECUTABLE_LANGUAGES for block in manual.read_code_blocks(page))
]


def get_page_name(page):
    return page.name


@pytest.mark.parametrize("page", EXECUTABLE_PAGES, ids=get_page_name)
def test_code_blocks_when_run_in_order_print_the_shown_output(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs"))
    blocks = manual.read_code_blocks(page)
    for block, next_block in zip(blocks, [*blocks[1:], None], strict=True):
        if block.language not in manual.EXECUTABLE_LANGUAGES:
            continue
        shows_output = next_block and next_block.title in manual.OUTPUT_TITLES
        shows_training = shows_output and block.text.splitlines()[-1].startswith("qfleet train")
        output = manual.run_code_block(block, tmp_path, shorten_training=not shows_training)
        if shows_output:
            assert manual.is_shown_output(output, next_block), f"{block.text}printed:\n{output}"


@pytest.mark.parametrize(
    ("title", "output", "expected"),
    [
        ("Output", "...\nsolved: 1.5\n", True),
        ("Output", "...\nsolved: 2.5\n", False),
        ("Example output", "a\nb\nsolved: -2,000\n", True),
        ("Example output", "a\nb\nfinished: 1.5\n", False),
        ("Example output", "solved: 1.5\nwarning\n", False),
    ],
)
def test_output_comparison_ignores_only_numbers_and_elided_lines(title, output, expected):
    block = manual.CodeBlock("text", title, "...\nsolved: 1.5\n")
    assert manual.is_shown_output(output, block) is expected


@pytest.mark.parametrize("page", manual.PAGES, ids=get_page_name)
def test_links_within_the_repository_have_a_file_and_an_anchor(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"]+)', manual.read_prose(page)):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.list_anchors(target), link


@pytest.mark.parametrize("page", manual.PAGES, ids=get_page_name)
def test_source_paths_in_a_page_exist(page):
    pattern = (
        r"`((?:actors|deploy|examples|learner|qfleet|qfleet_core|replay_server|tests)/[a-z_./]*)`"
    )
    paths = re.findall(pattern, manual.read_prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", manual.PAGES, ids=get_page_name)
def test_setting_keys_in_a_page_exist(page):
    known_keys = read_json(manual.DOCS_DIRECTORY / "config.schema.json")["properties"]
    keys = re.findall(rf"`((?:{'|'.join(SECTIONS)})\.[a-z_]+)[`=]", manual.read_prose(page))
    assert set(keys) - {"metrics.jsonl", "demonstrations.npz", *known_keys} == set()


def test_every_page_is_in_the_navigation_and_the_readme():
    names = {page.name for page in manual.DOCS_DIRECTORY.glob("*.md")}
    assert set(re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())) == names
    readme_names = re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text())
    assert {"index.md", *readme_names} == names


def create_env_with_info():
    """Return a CartPole whose `info` has one number, under the key that the manual shows."""

    class InfoWrapper(gymnasium.Wrapper):
        def step(self, action):
            *transition, _ = self.env.step(action)
            return *transition, {"KEY": 1.0}

    return InfoWrapper(gymnasium.make("CartPole-v1"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Short runs that together write every field that needs no GPU."""
    settings_by_preset = {
        "apex": {"env": create_env_with_info},
        "c51": {"algorithm__support": (0, 100)},
        "naf": {"env": "Pendulum-v1"},
        "sac": {"env": "Pendulum-v1", "replay__ratio": 1},
        "a3c": {},
        "ppo": {},
        "dqn": {"runner": "ray"},
    }
    directory = tmp_path_factory.mktemp("runs")
    return [
        run_training(directory / preset, preset=preset, steps=2000, eval__episodes=2, **settings)
        for preset, settings in settings_by_preset.items()
    ]


@pytest.mark.ray
def test_documented_metrics_fields_equal_those_of_real_runs(runs):
    written = {field for run in runs for line in read_metric_lines(run) for field in line}
    assert manual.read_table_names("metrics.md", "`metrics.jsonl`") == written | {
        "gpu_bytes",
        "cloning_loss",
    }


@pytest.mark.ray
def test_documented_status_fields_equal_those_of_real_runs(runs):
    statuses = [read_json(run.path / "status.json") for run in runs]
    line_fields = manual.read_table_names("metrics.md", "`metrics.jsonl`")
    written = {field for status in statuses for field in status} - line_fields
    assert manual.read_table_names("metrics.md", "`status.json`") == written | {
        "eval_return",
        "eval_interval",
        "eval_episodes",
        "eval_cut",
        "eval_failed",
        "eval_deterministic",
    }

    component_fields = {
        re.sub(r"^rung\d", "rungN", field)
        for status in statuses
        for component in status["components"]
        for field in component
        if component["role"] != "learner" or field not in line_fields
    }
    assert manual.read_table_names("metrics.md", "Components") == component_fields


@pytest.mark.ray
def test_documented_summary_fields_equal_those_of_a_real_run(runs):
    written = set(read_json(runs[0].path / "summary.json"))
    assert manual.read_table_names("metrics.md", "`summary.json`") == written | {"error"}


@pytest.mark.ray
def test_documented_stored_keys_equal_those_of_a_real_run(runs):
    with np.load(runs[0].path / "best.npz") as archive:
        assert manual.read_table_names("run-directory.md", "Weights") == set(archive)
    with np.load(max(runs[0].path.glob("checkpoints/*.npz"))) as archive:
        written = {re.sub(r"^local\..*", "local.*", key) for key in archive}
    documented = manual.read_table_names("run-directory.md", "Checkpoints")
    assert documented == written | {
        "gpu_random",
        "group.NAME.*",
        "mean_squared_reward",
        "run_env_calls",
    }


def test_documented_prometheus_metrics_equal_the_exported_ones():
    tables = [RUN_METRICS, *COMPONENT_METRICS.values()]
    exported = {name for table in tables for name, _ in table.values()}
    assert manual.read_table_names("metrics.md", "Prometheus") == exported | {"episode_info"}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The site, built as by `make docs` from a copy of its sources."""
    directory = tmp_path_factory.mktemp("project")
    for name in ("docs", "qfleet", "qfleet_core"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "mkdocs.yml", directory)
    manual.run_command([sys.executable, "-m", "zensical", "build", "--strict"], directory)
    return directory / "build" / "site"


@pytest.mark.parametrize(
    ("term", "expected_location"),
    [
        ("rate limiter", "architecture/#rate-limiter"),
        ("parameter server", "architecture/#parameter-server"),
        ("PopArt", "algorithms/#popart"),
        ("target network", "algorithms/#deep-q-learning"),
        ("checkpoint", "run-directory/#checkpoints"),
    ],
)
def test_search_index_for_a_standard_term_has_its_section(site_directory, term, expected_location):
    items = json.loads((site_directory / "search.json").read_text())["items"]
    locations = [
        item["location"] for item in items if term.lower() in (item["title"] + item["text"]).lower()
    ]
    assert expected_location in locations


@pytest.mark.parametrize(
    ("page_name", "function"),
    [
        ("api", qfleet.train),
        ("api", qfleet.load_policy),
        ("api", qfleet.follow_policy),
        ("api", qfleet.estimate_values),
        ("extension-api", Policy.act),
        ("extension-api", Updater.add_parameter_group),
    ],
)
def test_api_page_shows_a_function_with_its_signature_and_docstring(
    site_directory, page_name, function
):
    markup = (site_directory / page_name / "index.html").read_text()
    text = " ".join(html.unescape(re.sub(r"<[^>]+>", "", markup)).split())
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    parameters = "".join(rf"{name}: [^:]+" for name in names)
    assert re.search(rf"\b{function.__name__}\( ?{parameters}\) -> ", text)
    assert inspect.getdoc(function).splitlines()[0].replace("`", "") in text


def test_site_pages_load_nothing_from_other_hosts(site_directory):
    pages = list(site_directory.rglob("*.html"))
    assert len(pages) > 20
    for page in pages:
        assert not re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//', page.read_text()), page
