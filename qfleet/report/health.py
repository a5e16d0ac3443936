"""Recognizes the usual ways in which training fails, from a run's metrics."""

from statistics import fmean

from qfleet.report.run_data import StoredRun
from qfleet.utils.text_format import format_number

# Trends are judged on the mean of this many of the last values, and need twice as many.
RECENT_COUNT = 3
COLLAPSED_ENTROPY_FRACTION = 0.02
# A return counts as low within this fraction of the training returns' range from their minimum.
LOW_RETURN_FRACTION = 0.5
MAX_VALUE_BOUND_FACTOR = 2


def diagnose_run(run: StoredRun) -> list[str]:
    """Return a description and a remedy for each sign that `run` is unhealthy."""
    if run.status["status"] == "solved":
        return []
    if message := _check_rewards(run):
        return [message]  # It explains any other sign.
    checks = (_check_entropy, _check_values, _check_evaluation_gap)
    return [message for check in checks if (message := check(run))]


def _get_values(run: StoredRun, key: str) -> list[float]:
    return run.get_series("env_steps", key).y


def _check_rewards(run: StoredRun) -> str | None:
    magnitudes = _get_values(run, "max_abs_reward")
    if not magnitudes or any(magnitudes):
        return None
    return (
        "No reward was ever seen, so there is nothing to learn from. Shape the reward with "
        "env.train_wrappers, give demonstrations, or explore with bootstrapped-dqn."
    )


def _check_entropy(run: StoredRun) -> str | None:
    entropies = _get_values(run, "entropy")
    returns = _get_values(run, "train_return")
    if (
        "algorithm.entropy" not in run.config
        or min(len(entropies), len(returns)) < 2 * RECENT_COUNT
    ):
        return None
    action_spec = run.directory.read_spec().action
    if action_spec.kind != "discrete":  # A differential entropy has no lower bound.
        return None
    entropy = fmean(entropies[-RECENT_COUNT:])
    is_collapsed = entropy < COLLAPSED_ENTROPY_FRACTION * action_spec.max_entropy
    low_return = min(returns) + LOW_RETURN_FRACTION * (max(returns) - min(returns))
    if not is_collapsed or fmean(returns[-RECENT_COUNT:]) > low_return:
        return None
    return (
        f"Entropy collapsed to {format_number(entropy)} while the return is low, so the policy no "
        "longer explores. Lower algorithm.lr, or raise algorithm.entropy."
    )


def _check_values(run: StoredRun) -> str | None:
    values = _get_values(run, "q")
    magnitudes = _get_values(run, "max_abs_reward")
    gamma = run.config["algorithm.gamma"]
    # Randomized priors make values optimistic by design.
    if not (values and magnitudes) or gamma == 1 or "algorithm.prior_scale" in run.config:
        return None
    bound = max(magnitudes) / (1 - gamma)
    value = fmean(map(abs, values[-RECENT_COUNT:]))
    if value <= MAX_VALUE_BOUND_FACTOR * bound:
        return None
    return (
        f"Values diverge: their magnitude is {format_number(value)}, and these rewards allow at "
        f"most {format_number(bound)}. Lower algorithm.lr, or update the target network less often."
    )


def _check_evaluation_gap(run: StoredRun) -> str | None:
    lines = [line for line in run.evaluation_lines if "train_return" in line][-RECENT_COUNT:]
    returns = _get_values(run, "train_return") + [line["train_return"] for line in lines]
    if len(lines) < RECENT_COUNT:
        return None
    for line in lines:
        tolerance = LOW_RETURN_FRACTION * max(
            max(returns) - min(returns), abs(line["train_return"])
        )
        upper_bound = (line.get("eval_interval") or [line["eval_return"]])[-1]
        if upper_bound >= line["train_return"] - tolerance:
            return None
    evaluation, training = (
        format_number(lines[-1][key]) for key in ("eval_return", "train_return")
    )
    return (
        f"Evaluation ({evaluation}) is far below training ({training}). If eval.kwargs gives other "
        "scenarios, train on more varied ones. Otherwise the greedy policy may repeat itself in a "
        "loop: set eval.deterministic=false, or add memory with network.recurrent."
    )
