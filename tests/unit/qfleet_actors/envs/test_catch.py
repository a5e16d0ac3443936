import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from qfleet_actors.envs.catch import ENV_ID


@pytest.mark.parametrize("observation", ["state", "pixels"])
def test_catch_with_either_observation_passes_the_gymnasium_checker(observation):
    check_env(gymnasium.make(ENV_ID, observation=observation, render_mode="rgb_array").unwrapped)


def move_towards_ball(ball_column, paddle_column):
    return 1 + (ball_column > paddle_column) - (ball_column < paddle_column)


def move_to_far_edge(ball_column, paddle_column):
    return 2 if ball_column < 2 else 0


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("policy", "expected"), [(move_towards_ball, 1), (move_to_far_edge, -1)])
def test_catch_on_last_step_rewards_a_catch_and_penalizes_a_miss(seed, policy, expected):
    env = gymnasium.make(ENV_ID, render_mode="ansi")
    env.reset(seed=seed)
    ball_column = env.render().index("#")
    for _ in range(9):
        paddle_column = env.render().splitlines()[-1].index("#")
        _, reward, terminated, _, _ = env.step(policy(ball_column, paddle_column))
    assert reward == expected
    assert terminated
