import pytest

from qfleet import UsageError
from tests.support.components import create_plan
from tests.support.envs import create_noise_env


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"replay__warmup": 2000, "replay__capacity": 1000},
            "learning would never start.* at most 1,000 transitions",
        ),
        # Each of 16 environments keeps its last 3 steps as lookahead.
        (
            {"replay__warmup": 2000, "steps": 1000},
            "learning would never start.* at most 952 transitions",
        ),
        ({"replay__capacity": 64, "replay__shards": 2}, "each of 2 shards must hold a segment"),
        ({"replay__capacity": 10**12}, "replay.capacity=1,000,000,000,000 needs .* GB"),
    ],
)
def test_plan_replay_with_impossible_sizes_names_cause(settings, message):
    with pytest.raises(UsageError, match=message):
        create_plan(**settings)


def test_plan_replay_over_memory_limit_reports_needed_allowed_and_raw_sizes():
    with pytest.raises(UsageError, match=r"needs 8\.\d+ GB, and 4.000 GB .* 7.056 GB before"):
        create_plan(create_noise_env, env__stack=4, replay__capacity=10**6, replay__memory_gb=4)


def test_plan_replay_for_million_pong_steps_expects_under_one_gigabyte():
    assert create_plan("ALE/Pong-v5", "atari/apex").shard.expected_bytes < 1e9


@pytest.mark.parametrize(
    ("env", "preset", "settings", "expected_ratio"),
    [
        ("MinAtar/Breakout-v1", "apex", {}, 2),
        ("MinAtar/Breakout-v1", "apex", {"replay__ratio": 8}, 8),
        ("MinAtar/Breakout-v1", "apex", {"replay__ratio": None}, None),
        ("MinAtar/Breakout-v1", "dqn", {}, 8),
        ("ALE/Pong-v5", "apex", {}, 8),
        ("CartPole-v1", "apex", {}, 8),
    ],
    ids=str,
)
def test_plan_replay_lowers_default_ratio_only_for_apex_on_small_images(
    env, preset, settings, expected_ratio
):
    assert create_plan(env, preset, **settings).config.replay.ratio == expected_ratio
