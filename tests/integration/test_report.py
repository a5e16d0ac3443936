"""Reports, as a browser shows them."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from qfleet.report.builder import write_report
from qfleet.storage.run_directory import get_run_directory
from qfleet.utils.text_format import format_number
from tests.support.envs import ScriptedEnv
from tests.support.runs import read_metric_lines, run_cli, run_training
from tests.support.stored_runs import copy_stored_run

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
]
PHONE_VIEWPORT = {"width": 390, "height": 800}
MARKUP = "</script><img src=x onerror=alert(1)><b>{{7*7}}</b>&amp;"

COMMON_TITLES = {"Return vs. steps", "Steps per second", "Predicted value and observed return"}
# For each preset: the run's settings, and the titles of its other panels.
CASES = {
    "rainbow": (
        {"env": "qfleet/Catch-v0", "env__kwargs": {"observation": "pixels"}},
        {"Return distributions", "Saliency of the value and advantage streams"},
    ),
    "apex": (
        {"algorithm__distribution": "quantile", "algorithm__atoms": 5},
        {"Return vs. epsilon", "Saliency of the value stream", "Episode video"},
    ),
    "q-table": ({"env": "FrozenLake-v1"}, {"Q-table"}),
    "naf": ({"env": "Pendulum-v1", "env__max_episode_steps": 20}, {"Return vs. noise"}),
    "ppo": ({}, set()),
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS
        )
        yield chromium
        chromium.close()


def open_report(browser, path):
    """Return the page, after checking that it draws every plot with no error and no request."""
    page = browser.new_page(viewport=PHONE_VIEWPORT, offline=True)
    problems = []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda request: request.url.startswith("http") and problems.append(request))
    page.goto(path.as_uri())
    for plot in page.locator(".plot").all():
        plot.locator(".point, .js-line, .hm image").first.wait_for(state="attached")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    assert problems == []
    return page


@pytest.mark.needs("chromium")
@pytest.mark.parametrize("preset", CASES)
def test_report_on_one_run_shows_score_and_panels_of_its_algorithm(tmp_path, browser, preset):
    settings, expected_titles = CASES[preset]
    run = run_training(tmp_path / "run", preset=preset, steps=4000, **settings)

    write_report([run], tmp_path / "report.html")

    page = open_report(browser, tmp_path / "report.html")
    assert COMMON_TITLES | expected_titles <= set(page.locator("h2").all_inner_texts())
    assert page.locator("dd").first.inner_text() == format_number(run.eval_return)


@pytest.mark.needs("chromium")
def test_report_with_markup_in_names_and_settings_shows_it_as_text(tmp_path, browser):
    for seed, note in enumerate([MARKUP, MARKUP, "plain"]):
        copy_stored_run(tmp_path / f"<i>{seed}", seed, note)

    write_report([tmp_path], tmp_path / "report.html")

    page = open_report(browser, tmp_path / "report.html")
    assert MARKUP in page.locator("section td").first.inner_text()
    assert MARKUP in page.locator(".legendtext").first.text_content()
    assert f"<i>0: {MARKUP}" in page.locator("header").inner_text()
    assert page.locator("img, i").count() == 0


@pytest.mark.needs("chromium")
def test_report_on_run_that_has_just_started_shows_it_as_running(tmp_path, browser):
    run = copy_stored_run(tmp_path / "run")
    for path in [*run.glob("**/*.npz"), run / "summary.json"]:
        path.unlink()
    (run / "metrics.jsonl").write_text('{"seconds": 0.')

    with get_run_directory(run).backend.acquire_lock():
        write_report([run], tmp_path / "report.html")

    page = open_report(browser, tmp_path / "report.html")
    assert "running" in page.inner_text("header")
    assert f"{run} contains no weights yet" in page.inner_text("main")


@pytest.mark.needs("chromium")
def test_report_on_run_whose_environment_cannot_be_imported_says_so(tmp_path, browser):
    run = run_training(tmp_path / "run", lambda: ScriptedEnv(), steps=900)

    write_report([run], tmp_path / "report.html")

    text = open_report(browser, tmp_path / "report.html").inner_text("main")
    assert "The policy could not be run" in text
    assert "Return vs. steps" in text


def test_tensorboard_events_from_report_or_training_match_metrics_log(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read_event_steps():
        events = EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
        return [event.step for event in events.Tensors("updates")]

    run_training(tmp_path, steps=2000)
    result = run_cli("report", tmp_path, "--tensorboard", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert read_event_steps() == [line["env_steps"] for line in read_metric_lines(tmp_path)]

    run_training(tmp_path, steps=4000, metrics__tensorboard=True)
    assert read_event_steps() == [line["env_steps"] for line in read_metric_lines(tmp_path)]
