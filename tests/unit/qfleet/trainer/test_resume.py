import pytest

from qfleet import UsageError
from qfleet.storage.run_directory import get_run_directory
from qfleet.trainer.resume import validate_resume_config
from tests.support.components import create_plan
from tests.support.custom_algorithm import CUSTOM_ALGORITHM_NAME, REDECLARING_ALGORITHM_NAME


def validate_resume_with_changes(path, algorithm_name, **changes):
    """Store a run with the algorithm's defaults in `path`, and validate a resume with `changes`."""
    stored_plan = create_plan(algorithm__name=algorithm_name)
    directory = get_run_directory(path)
    directory.initialize_run(stored_plan.config, stored_plan.spec, "run1")
    validate_resume_config(directory, create_plan(algorithm__name=algorithm_name, **changes).config)


def test_validate_resume_config_with_changed_custom_settings_names_only_fixed_one(tmp_path):
    changes = {"algorithm__head_count": 3, "algorithm__bonus_scale": 0.5}
    with pytest.raises(UsageError, match=r"a change to algorithm\.head_count \(was 2\)\. Give"):
        validate_resume_with_changes(tmp_path, CUSTOM_ALGORITHM_NAME, **changes)


def test_validate_resume_config_with_changed_redeclared_fixed_setting_refuses_it(tmp_path):
    with pytest.raises(UsageError, match=r"algorithm\.dueling \(was False\)"):
        validate_resume_with_changes(tmp_path, REDECLARING_ALGORITHM_NAME, algorithm__dueling=True)
