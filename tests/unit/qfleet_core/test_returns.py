import numpy as np
import pytest

from qfleet_core.returns import compute_discounted_returns, compute_gae, compute_n_step_returns

GAMMA = 0.5


def sample_steps(shape, seed):
    """Return random rewards, and `terminated` and `done` flags."""
    rng = np.random.default_rng(seed)
    rewards = rng.integers(8, size=shape).astype(np.float32)
    terminated = rng.random(shape) < 0.15
    return rewards, terminated, terminated | (rng.random(shape) < 0.15)


def test_discounted_returns_with_scalar_discount_sum_along_the_last_axis():
    rewards = np.float32([[1, 2, 4], [8, 0, 0]])
    returns = compute_discounted_returns(rewards, GAMMA)
    assert returns.tolist() == [[3, 4, 4], [8, 0, 0]]
    assert returns.dtype == np.float32
    assert rewards.tolist() == [[1, 2, 4], [8, 0, 0]]


def test_discounted_returns_with_zero_discount_end_at_that_step():
    returns = compute_discounted_returns(np.array([1.0, 2, 4, 8]), np.array([0.5, 0, 0.25, 0.5]))
    assert returns.tolist() == [2, 2, 6, 8]


@pytest.mark.parametrize(("gae_lambda", "expected"), [(0, [1, 2]), (0.5, [1.5, 2]), (1, [2, 2])])
def test_gae_with_lambda_interpolates_between_td_error_and_return(gae_lambda, expected):
    # The TD errors are 1 + 0.5 * 4 - 2 and 2 + 0.5 * 8 - 4.
    flags = np.zeros((1, 2), bool)
    rewards = np.float32([[1, 2]])
    advantages = compute_gae(rewards, np.float32([[2, 4, 8]]), flags, flags, GAMMA, gae_lambda)
    assert advantages.tolist() == [expected]


def test_gae_at_truncation_bootstraps_and_ignores_the_next_episode():
    # Time step 2 holds the truncated episode's last observation, whose value is 4.
    advantages = compute_gae(
        rewards=np.float32([[1, 1, 0, 100]]),
        values=np.float32([[0, 0, 4, 0, 0]]),
        terminated=np.array([[False, False, False, True]]),
        done=np.array([[False, True, False, True]]),
        gamma=GAMMA,
        gae_lambda=0.5,
    )
    assert advantages[0, [0, 1, 3]].tolist() == [1.75, 3, 100]


def test_gae_on_random_episodes_matches_the_sum_of_td_errors():
    rewards, terminated, done = sample_steps((3, 20), seed=0)
    values = np.random.default_rng(1).normal(size=(3, 21)).astype(np.float32)
    expected = np.zeros(rewards.shape)
    for env, start in np.ndindex(rewards.shape):
        for time in range(start, 20):
            next_value = 0 if terminated[env, time] else values[env, time + 1]
            td_error = rewards[env, time] + GAMMA * next_value - values[env, time]
            expected[env, start] += (GAMMA * 0.8) ** (time - start) * td_error
            if done[env, time]:
                break
    advantages = compute_gae(rewards, values, terminated, done, GAMMA, 0.8)
    np.testing.assert_allclose(advantages, expected, atol=1e-5)


def test_n_step_returns_with_exploratory_action_end_before_it():
    flags = np.zeros((6, 1), bool)
    rewards = np.float32([[1], [2], [4], [8], [16], [32]])
    exploratory = np.array([[True], [False], [True], [False], [False], [False]])
    returns = compute_n_step_returns(rewards, flags, flags, 3, GAMMA, exploratory)
    assert returns.reward.ravel().tolist() == [2, 2, 12]
    assert returns.discount.ravel().tolist() == [0.25, 0.5, 0.125]
    assert returns.bootstrap_offset.ravel().tolist() == [2, 1, 3]


@pytest.mark.parametrize("n_step", [1, 2, 5])
def test_n_step_returns_on_random_episodes_match_a_loop(n_step):
    rewards, terminated, done = sample_steps((20 + n_step, 3), seed=n_step)
    returns = compute_n_step_returns(rewards, terminated, done, n_step, GAMMA)
    assert returns.reward.shape == (20, 3)
    for start, env in np.ndindex(20, 3):
        count = 1
        while count < n_step and not done[start + count - 1, env]:
            count += 1
        reward = sum(GAMMA**offset * rewards[start + offset, env] for offset in range(count))
        discount = 0 if terminated[start + count - 1, env] else GAMMA**count
        assert [array[start, env] for array in returns] == [reward, discount, count]


def test_gae_with_ratios_gives_vtrace_targets():
    rewards, values = np.float32([[1, 2, 4]]), np.float32([[2, 4, 8, 16]])
    flags = np.zeros((1, 3), bool)
    ratios = np.float32([[0.5, 3, 0.25]])
    advantages = compute_gae(rewards, values, flags, flags, GAMMA, 1, ratios)
    # The TD errors are 1, 2 and 4, and the second ratio is truncated to 1.
    assert (values[:, :-1] + advantages).tolist() == [
        [2 + 0.5 * (1 + 2.5 / 2), 4 + 2 + 1 / 2, 8 + 1]
    ]


def test_gae_with_ratios_matches_the_sum_that_defines_vtrace():
    rewards, terminated, done = sample_steps((4, 12), seed=0)
    rng = np.random.default_rng(0)
    values, ratios = rng.normal(size=(4, 13)), rng.uniform(0, 2, (4, 12))
    expected = np.zeros(rewards.shape)
    for env, start in np.ndindex(expected.shape):
        for time in range(start, 12):
            next_value = 0 if terminated[env, time] else values[env, time + 1]
            td_error = rewards[env, time] + GAMMA * next_value - values[env, time]
            trace = np.prod(GAMMA * 0.75 * np.minimum(ratios[env, start:time], 1))
            expected[env, start] += trace * min(ratios[env, time], 1) * td_error
            if done[env, time]:
                break
    advantages = compute_gae(rewards, values, terminated, done, GAMMA, 0.75, ratios)
    np.testing.assert_allclose(advantages, expected)
