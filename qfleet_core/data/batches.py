"""The batches that updaters learn from.

`T` is `np.ndarray` in actors and buffers, and `torch.Tensor` in the learner. An observation maps
input names to frame stacks, each of shape [..., stack_size, *frame shape].
"""

from typing import NamedTuple


class TransitionBatch[T](NamedTuple):
    """B transitions from replay. The target is `reward + discount * V(next_observation)`.

    Attributes:
        observation: Stacks of shape [B, stack_size, ...].
        action: [B, action size].
        reward: [B]. The discounted sum of up to `algorithm.n_step` rewards.
        discount: [B]. 0 after a termination, otherwise gamma to the number of rewards summed.
        next_observation: The stacks to bootstrap from.
        weight: [B]. Importance-sampling weights, at most 1.
    """

    observation: dict[str, T]
    action: T
    reward: T
    discount: T
    next_observation: dict[str, T]
    weight: T


class RolloutBatch[T](NamedTuple):
    """L consecutive on-policy steps of N environments.

    Attributes:
        observation: Stacks of shape [N, L + 1, stack_size, ...]. The last is for bootstrapping.
        action: [N, L, action size].
        log_prob: [N, L]. The log-probability of the action under the behavior policy.
        reward: [N, L].
        valid: [N, L]. False for the autoreset step after an episode's end.
        terminated: [N, L]. True where the next state has no value.
        done: [N, L]. True where the episode is terminated or truncated.
        value: [N, L + 1] state values, or None if the actor did not compute them.
        history_length: [N, L + 1], as in `Trajectory`. If it is set, `observation` has each frame
            once, as [N, stack_size + L, ...]. The learner stacks them before an updater sees them.
        weights_version: [N]. The version of the behavior policy, if it may lag.
    """

    observation: dict[str, T]
    action: T
    log_prob: T
    reward: T
    valid: T
    terminated: T
    done: T
    value: T | None = None
    history_length: T | None = None
    weights_version: T | None = None


class GradientBatch[T](NamedTuple):
    """A gradient that an A3C actor computed. The leading axis has length 1.

    Attributes:
        gradient: [1, parameters].
        weights_version: [1]. The version of the weights at which it was computed.
        value_targets: [1, 2]. Two points with the mean and variance of the value targets.
        metrics: The actor's loss metrics by name, each [1].
    """

    gradient: T
    weights_version: T
    value_targets: T
    metrics: dict[str, T]


type Batch[T] = TransitionBatch[T] | RolloutBatch[T] | GradientBatch[T]
