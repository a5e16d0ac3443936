"""`qfleet eval --record`, which stores a policy's episodes as a Minari dataset."""

import copy
import warnings
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from qfleet.inference.model import PolicySnapshot
from qfleet.inference.policy import TrainedPolicy
from qfleet_actors.envs.base import convert_scalar, get_time_limit
from qfleet_actors.envs.factory import create_env
from qfleet_actors.envs.serial import find_mask_method
from qfleet_actors.evaluator import DEFAULT_MAX_EPISODE_STEPS, MAX_SEED, MIN_SEED
from qfleet_core.errors import UsageError, format_error
from qfleet_core.utils.trees import merge_trees


def record_dataset(
    snapshot: PolicySnapshot, dataset_id: str, episode_count: int, seed: int
) -> None:
    """Run `episode_count` episodes, and store them under `MINARI_DATASETS_PATH` as `dataset_id`.

    Raises:
        UsageError: If the `minari` extra is missing, the dataset exists, or it cannot be stored.
    """
    try:
        import minari
        from minari.data_collector import EpisodeBuffer
    except ModuleNotFoundError:
        raise UsageError("--record needs qfleet's `minari` extra: install it") from None
    if minari.storage.get_dataset_path(dataset_id).exists():
        raise UsageError(f"the Minari dataset {dataset_id} exists already")
    config = snapshot.config
    policy = TrainedPolicy(snapshot)
    rng = policy.rng = np.random.default_rng(seed)
    with closing(create_env(config.eval_env, None, 0)) as env:
        if not isinstance(env, gymnasium.Env):
            raise UsageError("--record needs an environment that is not a VectorEnv")
        buffers = [
            EpisodeBuffer(**_run_episode(env, policy, config.eval.max_steps, episode_seed))
            for episode_seed in rng.integers(MIN_SEED, MAX_SEED, episode_count).tolist()
        ]
        try:
            with warnings.catch_warnings(action="ignore"):  # It asks for an author and a link.
                minari.create_dataset_from_buffers(
                    dataset_id,
                    buffers,
                    observation_space=env.observation_space,
                    action_space=env.action_space,
                    algorithm_name=config.algorithm.name,
                    jpeg_encoding=False,
                )
        except (ValueError, NotImplementedError) as error:
            raise UsageError(f"Minari cannot store {dataset_id}. {format_error(error)}") from None


def _run_episode(
    env: gymnasium.Env, policy: TrainedPolicy, max_steps: int | None, seed: int
) -> dict[str, Any]:
    """Return the fields of Minari's `EpisodeBuffer`."""
    policy.reset()
    observation, info = env.reset(seed=seed)
    mask_method = find_mask_method(env)
    observations = []
    masks: list[np.ndarray] = []
    steps = []

    def record_observation() -> None:
        observations.append(copy.deepcopy(observation))
        if policy.spec.has_separate_mask:
            mask = mask_method() if mask_method else info.get("action_mask")
            masks.append(masks[-1] if mask is None else policy.spec.action.flatten_mask(mask))

    record_observation()
    max_steps = max_steps or get_time_limit(env, None) or DEFAULT_MAX_EPISODE_STEPS
    terminated = truncated = False
    while not (terminated or truncated):
        action = policy.act(observation, masks[-1] if masks else None, policy.deterministic)
        observation, reward, terminated, truncated, info = env.step(action)
        truncated = truncated or len(observations) == max_steps
        steps.append((action, convert_scalar(reward), bool(terminated), bool(truncated)))
        record_observation()
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    return {
        "seed": seed,
        "observations": merge_trees(np.stack, observations),
        "actions": merge_trees(np.stack, actions),
        "rewards": rewards,
        "terminations": terminations,
        "truncations": truncations,
        "infos": {"action_mask": np.stack(masks)} if masks else {},
    }
