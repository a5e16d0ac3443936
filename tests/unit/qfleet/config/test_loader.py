import pytest

from qfleet import UsageError
from qfleet.config.loader import load_config
from qfleet.config.parser import parse_assignments
from qfleet.config.presets import list_presets
from qfleet_core.settings import SYNCHRONOUS_QUEUE
from tests.support.custom_algorithm import CUSTOM_ALGORITHM_NAME, REDECLARING_ALGORITHM_NAME

USE_CUSTOM_ALGORITHM = f"algorithm.name={CUSTOM_ALGORITHM_NAME}"
PLAIN_YAML = "extends: cartpole/apex\nsteps: 2000000\nalgorithm:\n  lr: 0.0001\n"


def load_with_assignments(*assignments, source="cartpole/apex"):
    return load_config(source, parse_assignments(list(assignments)))


@pytest.mark.parametrize("name", list_presets())
def test_load_config_with_each_preset_selects_its_algorithm(name):
    config = load_config(name, {} if "/" in name else {"env.id": "CartPole-v1"})
    assert config.algorithm.name == name.rpartition("/")[2].removesuffix("-small")


def test_load_config_with_file_and_assignments_converts_and_merges_values(tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text("env: {id: X, kwargs: {a: 1e-4, b: 010}}\nsteps: 1e6\nalgorithm: {lr: 1e-4}")
    config = load_with_assignments("algorithm.double=false", "env.kwargs.c=[1, 2]", source=path)
    assert config.algorithm.lr == 0.0001
    assert config.steps == 10**6
    assert config.algorithm.double is False
    assert config.env.kwargs == {"a": 0.0001, "b": 10, "c": [1, 2]}
    assert load_with_assignments("env.kwargs={size: 5}", source=path).env.kwargs == {"size": 5}


def test_load_config_with_null_clears_setting_or_restores_default():
    config = load_with_assignments("stop.return=null", "replay.ratio=null", "steps=null")
    assert config.stop.return_ is None
    assert config.replay.ratio is None
    assert config.steps == 1_000_000


def test_load_config_with_null_restores_value_of_algorithm_preset():
    config = load_with_assignments("algorithm.name=dqn", "algorithm.n_step=null")
    assert config.algorithm.n_step == 1


def test_load_config_with_other_algorithm_name_keeps_task_and_switches_defaults():
    assert load_with_assignments("algorithm.name=rainbow").algorithm.distribution == "categorical"
    config = load_with_assignments("algorithm.name=ppo")
    assert config.env.id == "CartPole-v1"
    assert config.algorithm.buffer_type == SYNCHRONOUS_QUEUE


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["algorithm.gama=0.9"], r"no setting algorithm.gama. Did you mean algorithm.gamma\?"),
        (["lr=0.1"], r"Did you mean algorithm.lr\?"),
        (["algorithm.gamma=1.5"], "algorithm.gamma is 1.5: it should be less than or equal to 1"),
        (["steps=lots"], "steps is 'lots'"),
        (["steps=1.5"], "steps is 1.5"),
        (["steps=true"], "steps is True: it should be a number"),
        (["algorithm.lr=.nan"], "algorithm.lr is nan"),
        (["network.hidden=[64, 0]"], r"network.hidden is \[64, 0\]"),
        (["algorithm.atoms=11"], "atoms would be ignored, because algorithm.distribution is none"),
        (
            ["algorithm.name=ppo", "replay.capacity=9"],
            "replay.capacity would be ignored.* no replay",
        ),
        (["algorithm.target=none", "algorithm.double=true"], "double would be ignored"),
        (["algorithm.clip=0.1"], "ignored by apex. It is an option of impala, ppo"),
        (["algorithm.name=td3"], "Choose from apex"),
        (
            ["algorithm.name=c51", "algorithm.support=[1, -1]"],
            r"algorithm.support is \[1, -1\]: .* v_min below v_max",
        ),
        (["replay=5"], "replay is a section"),
        (["steps"], "KEY=VALUE"),
        (["env.id=null"], "env.id is not set"),
    ],
)
def test_load_config_with_invalid_setting_names_it(assignments, message):
    with pytest.raises(UsageError, match=message):
        load_with_assignments(*assignments)


def test_load_config_with_misspelled_preset_suggests_nearest():
    with pytest.raises(UsageError, match=r"Did you mean cartpole/apex\?"):
        load_config("cartpol/apex")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.yaml", PLAIN_YAML.encode("utf-8-sig")),
        ("utf16.yaml", PLAIN_YAML.encode("utf-16")),
        ("crlf.yml", PLAIN_YAML.replace("\n", "\r\n").encode()),
        ("größe 設定.yaml", ("# größer ✓\n" + PLAIN_YAML).encode()),
        ("numbers.yaml", PLAIN_YAML.replace("2000000", "2e6").replace("0.0001", "1E-4").encode()),
        ("dotted.yaml", b"extends: cartpole/apex\nsteps: 2_000_000\nalgorithm.lr: '1e-4'\nreplay:"),
        ("tabs.json", b'{\n\t"extends": "cartpole/apex", "steps": 2e6, "algorithm": {"lr": 1e-4}}'),
        ("child.yaml", b"extends: plain.yaml"),
    ],
)
def test_load_config_with_other_encoding_or_notation_returns_same_config(tmp_path, name, content):
    (tmp_path / "plain.yaml").write_text(PLAIN_YAML)
    (tmp_path / name).write_bytes(content)
    assert load_config(tmp_path / name) == load_config(tmp_path / "plain.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN_YAML + "algorithm.lr: 1", r"algorithm.lr is set twice in .*invalid\.yaml"),
        ("extends: invalid.yaml", r"invalid\.yaml extends itself"),
    ],
)
def test_load_config_with_contradictory_file_names_it(tmp_path, content, message):
    (tmp_path / "invalid.yaml").write_text(content)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "invalid.yaml")


def test_load_config_with_custom_settings_whose_requirements_hold_accepts_them():
    config = load_with_assignments(
        USE_CUSTOM_ALGORITHM, "algorithm.bonus_scale=0.5", "algorithm.seed_offset=7", "runner=ray"
    )
    assert config.algorithm.bonus_scale == 0.5
    assert config.algorithm.seed_offset == 7


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (
            ["algorithm.bonus_scale=0.5", "algorithm.bonus=none"],
            "algorithm.bonus_scale would be ignored, because algorithm.bonus is none",
        ),
        (
            ["algorithm.seed_offset=7", "runner=local"],
            "algorithm.seed_offset would be ignored, because the local runner has one process",
        ),
    ],
)
def test_load_config_with_custom_setting_whose_requirement_fails_refuses_it(assignments, message):
    with pytest.raises(UsageError, match=message):
        load_with_assignments(USE_CUSTOM_ALGORITHM, *assignments)


def test_load_config_with_redeclared_setting_keeps_its_inherited_requirement():
    with pytest.raises(UsageError, match=r"algorithm\.tau would be ignored"):
        load_with_assignments(f"algorithm.name={REDECLARING_ALGORITHM_NAME}", "algorithm.tau=0.1")
