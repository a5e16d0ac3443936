import json

import jsonschema
import pytest

from qfleet.config.parser import read_config_file
from qfleet.config.presets import list_presets
from qfleet.config.schema import generate_pages
from tests.support.runs import ROOT


@pytest.fixture(scope="module")
def pages():
    return generate_pages()


@pytest.fixture(scope="module")
def validator(pages):
    return jsonschema.Draft202012Validator(json.loads(pages["config.schema.json"]))


def test_generate_pages_on_current_settings_matches_files_in_docs(pages):
    assert pages.keys() == {"settings.md", "config.schema.json"}
    for name, text in pages.items():
        stored_text = (ROOT / "docs" / name).read_text()
        assert stored_text == text, "run: python -m qfleet.config.schema docs"


def test_json_schema_with_each_preset_accepts_it(validator):
    for path in list_presets().values():
        assert list(validator.iter_errors(read_config_file(path))) == []


@pytest.mark.parametrize(
    ("config", "failed_keyword"),
    [
        ({"stepz": 1}, "additionalProperties"),
        ({"algorithm": {"gamma": 2}}, "maximum"),
        ({"runner": "slurm"}, "enum"),
    ],
)
def test_json_schema_with_invalid_config_rejects_it(validator, config, failed_keyword):
    assert [error.validator for error in validator.iter_errors(config)] == [failed_keyword]
