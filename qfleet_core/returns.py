"""Discounted returns, n-step returns and generalized advantage estimates."""

from typing import NamedTuple

import numpy as np


def compute_discounted_returns(rewards: np.ndarray, discounts: np.ndarray | float) -> np.ndarray:
    """Compute `returns[t] = rewards[t] + discounts[t] * returns[t + 1]` along the last axis.

    Args:
        rewards: Floats of shape [..., T]. To bootstrap, append the final value as a reward.
        discounts: A scalar, or an array that broadcasts to [..., T]. 0 ends a return.

    Returns:
        An array with the shape and dtype of `rewards`.
    """
    returns = rewards.copy()
    discounts = np.broadcast_to(discounts, returns.shape)
    for time in reversed(range(returns.shape[-1] - 1)):
        returns[..., time] += discounts[..., time] * returns[..., time + 1]
    return returns


def compute_gae(
    rewards: np.ndarray,
    values: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    gamma: float,
    gae_lambda: float,
    ratios: np.ndarray | None = None,
) -> np.ndarray:
    """Compute generalized advantage estimates (Schulman et al., 2016, arXiv:1506.02438).

    With `ratios`, it computes V-trace (Espeholt et al., 2018, arXiv:1802.01561) with both
    truncation levels at 1. The result is then both `v_s - V(x_s)` and the weighted advantage.

    Args:
        rewards: Shape [envs, T], float32.
        values: State values of shape [envs, T + 1]. The last column is the bootstrap value.
        terminated: Shape [envs, T]. True where the next state has no value.
        done: Shape [envs, T]. True where the episode is terminated or truncated.
        gamma: The discount factor.
        gae_lambda: 0 gives one-step TD errors; 1 gives Monte Carlo advantages.
        ratios: Shape [envs, T]. Each action's probability, over that under the behavior policy.

    Returns:
        Advantages of shape [envs, T].
    """
    td_errors = rewards + np.float32(gamma) * ~terminated * values[:, 1:] - values[:, :-1]
    discounts = np.float32(gamma * gae_lambda) * ~done
    if ratios is not None:
        truncated_ratios = np.minimum(ratios, 1)
        td_errors, discounts = truncated_ratios * td_errors, truncated_ratios * discounts
    return compute_discounted_returns(td_errors, discounts)


class NStepReturns(NamedTuple):
    """The n-step target is `reward + discount * V(observation[t + bootstrap_offset])`.

    Attributes:
        reward: The discounted sum of up to n rewards.
        discount: 0 after a termination, otherwise gamma ** bootstrap_offset.
        bootstrap_offset: The number of rewards in the sum.
    """

    reward: np.ndarray
    discount: np.ndarray
    bootstrap_offset: np.ndarray


def compute_n_step_returns(
    rewards: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    n_step: int,
    gamma: float,
    exploratory: np.ndarray | None = None,
) -> NStepReturns:
    """Compute the n-step returns of the first T time steps.

    Args:
        rewards: Shape [T + n_step, envs], float32.
        terminated: Shape [T + n_step, envs]. True where the next state has no value.
        done: Shape [T + n_step, envs]. True where the episode is terminated or truncated.
        n_step: The maximum number of rewards in a return.
        gamma: The discount factor.
        exploratory: Shape [T + n_step, envs]. A return ends before an action that is marked
            here, as in Watkins's Q(λ). None marks no action.

    Returns:
        Arrays of shape [T, envs].
    """
    length = len(rewards) - n_step
    step_discounts = np.where(terminated, np.float32(0), np.float32(gamma))
    reward_sums = rewards[:length].copy()
    discounts = step_discounts[:length].copy()
    bootstrap_offsets = np.ones(reward_sums.shape, np.uint8)
    continues = ~done[:length]
    for offset in range(1, n_step):
        window = slice(offset, offset + length)
        if exploratory is not None:
            continues &= ~exploratory[window]
        reward_sums += continues * discounts * rewards[window]
        np.multiply(discounts, step_discounts[window], out=discounts, where=continues)
        bootstrap_offsets += continues
        continues &= ~done[window]
    return NStepReturns(reward_sums, discounts, bootstrap_offsets)
