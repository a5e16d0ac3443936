"""`qfleet.estimate_values`: policy evaluation, which estimates V and Q of a fixed policy."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, get_args

from qfleet.evaluation.tabular_critic import RecordedEpisode, TabularCritic
from qfleet_core.errors import UsageError

if TYPE_CHECKING:  # Quoted where it is used, because `inspect.signature` evaluates annotations.
    from qfleet.evaluation.neural_critic import NeuralCritic

Method = Literal["td", "monte-carlo"]

DEFAULT_STEPS = 20_000
DEFAULT_EPSILON = 0.1
DEFAULT_SEED = 0


def estimate_values(
    source: str | os.PathLike | Iterable[RecordedEpisode],
    method: Method = "td",
    gamma: float | None = None,
    *,
    steps: int | None = None,
    epsilon: float | None = None,
    seed: int | None = None,
) -> "TabularCritic | NeuralCritic":  # noqa: UP037
    """Estimate the state values V and the action values Q of a fixed policy.

    Args:
        source: Recorded episodes, each a sequence of `(state, action, reward)` up to its
            termination, with hashable states and actions. Or a run directory, whose best policy
            is then run in its environment.
        method: `"td"` for TD(0), or `"monte-carlo"`.
        gamma: The discount factor. Default: 1 for episodes, and `algorithm.gamma` for a run.
        steps: For a run, the number of environment steps to collect. Default: 20,000.
        epsilon: For a run, the probability of a random action, without which Q would be trained on
            one action per state. The values are those of this ε-greedy policy. Default: 0.1.
        seed: For a run, seeds the environments, the random actions and the critic. Default: 0.

    Returns:
        A critic with `v(state)` and `q(state, action)`: a `TabularCritic` for episodes, and a
        `NeuralCritic` for a run. Like `policy.value`, a run's critic predicts clipped rewards under
        `env.clip_rewards`.

    Raises:
        UsageError: If an argument is out of range or does not apply to `source`, if the episodes
            are empty or have a reward that is not finite, or if the run has no weights.
    """
    if method not in get_args(Method):
        raise UsageError(f"method is {method!r}: it should be 'td' or 'monte-carlo'")
    if gamma is not None and not 0 <= gamma <= 1:
        raise UsageError(f"gamma is {gamma}: it should be from 0 to 1")
    use_td = method == "td"
    if isinstance(source, str | os.PathLike):
        from qfleet.evaluation.neural_critic import fit_neural_critic  # It imports torch.

        return fit_neural_critic(
            source,
            gamma,
            use_td,
            steps=DEFAULT_STEPS if steps is None else steps,
            epsilon=DEFAULT_EPSILON if epsilon is None else epsilon,
            seed=DEFAULT_SEED if seed is None else seed,
        )
    run_arguments = {"steps": steps, "epsilon": epsilon, "seed": seed}
    if ignored_names := [name for name, value in run_arguments.items() if value is not None]:
        raise UsageError(f"{', '.join(ignored_names)} would be ignored for recorded episodes")
    return TabularCritic(source, 1.0 if gamma is None else gamma, use_td)
