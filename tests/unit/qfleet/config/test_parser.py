import pytest

from qfleet import UsageError
from qfleet.config.parser import format_yaml, parse_yaml, read_config_file


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nsteps: 2\nalgorithm:\n  lr: 3\nsteps: 5", ", line 5: 'steps' is set twice"),
        ("seed: 1\nsteps: 2\nalgorithm:\n\tlr: 3\n", ", line 4: a tab"),
        ("- a", " should contain `key: value` lines"),
        ("env: !!python/object/apply:os.getcwd []", ", line 1: could not determine a constructor"),
    ],
)
def test_read_config_file_with_malformed_yaml_names_file_and_cause(tmp_path, content, message):
    (tmp_path / "invalid.yaml").write_text(content)
    with pytest.raises(UsageError, match=rf"invalid\.yaml{message}"):
        read_config_file(tmp_path / "invalid.yaml")


def test_format_yaml_with_strings_that_look_like_numbers_round_trips():
    value = {"exponent_text": "1e-4", "octal_text": "010", "number": 1e-4}
    assert parse_yaml(format_yaml(value), "the test") == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("deep.yaml", "a: " + "[" * 40 + "]" * 40, "over 32 levels deep"),
        ("deeper.yaml", "a: " + "[" * 5000 + "]" * 5000, "over 32 levels deep"),
        ("deep.json", '{"a": ' + "[" * 40 + "]" * 40 + "}", "over 32 levels deep"),
        ("cyclic.yaml", "a: &a [*a, *a]", "over 32 levels deep"),
        (
            "merges.yaml",
            "k0: &k0 {a: 1}\n"
            + "".join(f"k{n + 1}: &k{n + 1} {{<<: [{f'*k{n}, ' * 30}]}}\n" for n in range(9)),
            "aliases expand to over 1,000,000 values",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_read_config_file_beyond_limits_raises_usage_error(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_config_file(tmp_path / name)
