import json

import pytest

from qfleet_core.action_spec import ActionSpec
from qfleet_core.specs import EnvironmentSpec, ObservationSpec
from tests.support.runs import STORED_DIRECTORY, read_json
from tests.support.stored_files import STORED_RUN_NAMES

SPEC = EnvironmentSpec(
    observations=(
        ObservationSpec(
            path=("camera", 0),
            kind="image",
            shape=(3, 20, 30),
            dtype="uint8",
            channels_first=True,
            max_pixel_value=255.0,
            crop=(1, 2, 10, 12),
            grayscale=True,
            resize=(5, 6),
        ),
        ObservationSpec(("mode",), "index", (), "int64", (3,), (-1,)),
    ),
    action=ActionSpec("discrete", (2,), "int64", low=(5, -1), high=(6, 2)),
    has_action_mask=True,
    stack_size=4,
)
STORED_SPEC = {
    "leaves": [
        {
            "path": ["camera", 0],
            "kind": "image",
            "shape": [3, 20, 30],
            "dtype": "uint8",
            "sizes": [],
            "starts": [],
            "channels_first": True,
            "peak": 255.0,
            "crop": [1, 2, 10, 12],
            "grey": True,
            "resize": [5, 6],
        },
        {
            "path": ["mode"],
            "kind": "index",
            "shape": [],
            "dtype": "int64",
            "sizes": [3],
            "starts": [-1],
            "channels_first": False,
            "peak": 1.0,
            "crop": None,
            "grey": False,
            "resize": None,
        },
    ],
    "actions": {
        "kind": "discrete",
        "shape": [2],
        "dtype": "int64",
        "low": [5, -1],
        "high": [6, 2],
        "joint": False,
    },
    "masked": True,
    "stack": 4,
    "mask_leaf": None,
    "preprocessing": 2,
}


def convert_to_json(spec):
    return json.loads(json.dumps(spec.to_dict()))


def test_environment_spec_in_stored_form_has_the_keys_of_format_2():
    assert convert_to_json(SPEC) == STORED_SPEC
    assert EnvironmentSpec.from_dict(STORED_SPEC) == SPEC


@pytest.mark.parametrize("run_name", STORED_RUN_NAMES)
def test_environment_spec_of_stored_run_is_written_back_with_its_own_preprocessing(run_name):
    stored = read_json(STORED_DIRECTORY / run_name / "run.json")["spaces"]
    added = {"actions": stored["actions"] | {"joint": False}, "mask_leaf": None, "preprocessing": 1}
    assert convert_to_json(EnvironmentSpec.from_dict(stored)) == stored | added
