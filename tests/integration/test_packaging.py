"""The wheel, as a user's project sees it."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import PurePosixPath

import pytest
from hatchling.builders.wheel import WheelBuilder

from qfleet.config.presets import list_presets
from tests.support.runs import ROOT

PACKAGES = {
    "qfleet",
    "qfleet_actors",
    "qfleet_core",
    "qfleet_learner",
    "qfleet_presets",
    "qfleet_replay",
}
USER_PROGRAM = """import qfleet

run = qfleet.train("cartpole/apex")
reveal_type(run)
reveal_type(run.eval_return)
qfleet.trian
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = str(tmp_path_factory.mktemp("dist"))
    (path,) = WheelBuilder(str(ROOT)).build(directory=output_directory, versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_wheel_contains_exactly_the_typed_packages_and_their_data(wheel):
    names = set(wheel.namelist())
    top_level_names = {PurePosixPath(name).parts[0] for name in names}
    assert {name for name in top_level_names if not name.endswith(".dist-info")} == PACKAGES
    assert {f"{package}/py.typed" for package in PACKAGES} <= names
    assert "qfleet/report/page.html" in names
    preset_names = {name for name in names if name.endswith(".yaml")}
    assert preset_names == {f"qfleet_presets/{name}.yaml" for name in list_presets()}
    assert {"qfleet_presets/apex.yaml", "qfleet_presets/cartpole/apex.yaml"} <= preset_names


def test_mypy_in_user_project_with_installed_wheel_resolves_train(tmp_path, wheel):
    # The new environment has only the wheel, so mypy cannot find this checkout instead.
    environment = tmp_path / "environment"
    venv.create(environment)
    wheel.extractall(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    project = tmp_path / "project"
    project.mkdir()
    (project / "main.py").write_text(USER_PROGRAM)

    options = ["--python-executable", environment / "bin/python", "--no-error-summary"]
    command = [sys.executable, "-m", "mypy", *options, "main.py"]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)

    run_type, return_type, error = result.stdout.splitlines()
    assert run_type == 'main.py:4: note: Revealed type is "qfleet.trainer.run_summary.Run"'
    assert return_type.replace("builtins.", "").endswith('Revealed type is "float | None"')
    assert error.startswith('main.py:6: error: Module has no attribute "trian"')
