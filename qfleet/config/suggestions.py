"""Suggests a setting for a key that does not exist."""

import difflib
from collections.abc import Collection, Iterable

# Stable-Baselines3's arguments. Of several keys, the first that the algorithm has is suggested.
STABLE_BASELINES_NAMES = {
    "activation_fn": ["network.activation"],
    "buffer_size": ["replay.capacity"],
    "clip_range": ["algorithm.clip"],
    "ent_coef": ["algorithm.entropy", "algorithm.target_entropy"],
    "eval_freq": ["eval.every"],
    "exploration_final_eps": ["exploration.end"],
    "exploration_fraction": ["exploration.fraction"],
    "exploration_initial_eps": ["exploration.start"],
    "features_extractor_class": ["network.encoder"],
    "gradient_steps": ["replay.ratio"],
    "learning_rate": ["algorithm.lr"],
    "learning_starts": ["replay.warmup"],
    "lstm_hidden_size": ["network.recurrent_size"],
    "n_envs": ["actors.envs"],
    "n_epochs": ["algorithm.epochs"],
    "n_eval_episodes": ["eval.episodes"],
    "n_steps": ["algorithm.rollout", "algorithm.n_step", "actors.segment"],
    "n_timesteps": ["steps"],
    "net_arch": ["network.hidden"],
    "policy_kwargs": ["network.hidden"],
    "target_kl": ["algorithm.kl_stop"],
    "target_update_interval": ["algorithm.target_period"],
    "tensorboard_log": ["metrics.tensorboard"],
    "total_timesteps": ["steps"],
    "train_freq": ["replay.ratio"],
    "vf_coef": ["algorithm.value_weight"],
}


def suggest_key(key: str, known_keys: Collection[str]) -> str:
    """Return a sentence that names the most likely of `known_keys` for the unknown `key`."""
    name = key.rpartition(".")[2]
    translations = [other for other in STABLE_BASELINES_NAMES.get(name, []) if other in known_keys]
    same_name_keys = [other for other in known_keys if other.rpartition(".")[2] == name]
    return suggest_match(key, translations[:1] or same_name_keys or known_keys, cutoff=0)


def suggest_match(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that names the closest of `candidates`, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(candidates), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""
