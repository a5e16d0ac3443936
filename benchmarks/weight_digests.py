"""Print a digest of the weights after a short, seeded local run of every preset.

Usage: python -m benchmarks.weight_digests [OUTPUT_DIRECTORY]

Two commits that print the same table on one machine train identically, which is how a refactoring
is checked. Digests depend on the CPU and the torch version. The script uses only the public API
and the checkpoint format, so it also runs against other commits.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import qfleet

CONTINUOUS_ONLY = {"naf", "q-sampling", "q-ascent"}
COMMON_OVERRIDES = {"runner": "local", "seed": 1, "steps": 6000, "eval.episodes": 2}
ATARI_OVERRIDES = {"steps": 2200, "replay.warmup": 1500, "eval.max_steps": 50}
PIXEL_CATCH = {"env.id": "qfleet/Catch-v0", "env.kwargs": {"observation": "pixels"}, "env.stack": 3}

# Code paths that no preset selects, as name: (preset, overrides).
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "huber-rmsprop": ("dqn", {"algorithm.loss": "huber", "algorithm.optimizer": "rmsprop"}),
    "quantile-polyak": (
        "dqn",
        {"algorithm.distribution": "quantile", "algorithm.target": "polyak"},
    ),
    "boltzmann-sgd": ("dqn", {"exploration.kind": "boltzmann", "algorithm.optimizer": "sgd"}),
    "no-target-network": ("dqn", {"algorithm.target": "none"}),
    "fixed-support": ("c51", {"algorithm.support": [0, 100]}),
    "double-table": ("q-table", {"algorithm.double": True}),
    "no-baseline": ("reinforce", {"algorithm.baseline": False}),
    "masked-apex": ("apex", {"env.id": "Taxi-v4"}),
    "masked-ppo": ("ppo", {"env.id": "Taxi-v4"}),
    "tuple-observation": ("rainbow", {"env.id": "Blackjack-v1"}),
    "stacked-ppo": ("ppo", PIXEL_CATCH),
    "stacked-a3c": ("a3c", PIXEL_CATCH),
    "continuous-a3c": ("a3c", {"env.id": "Pendulum-v1"}),
    "clipped-rewards": ("apex", {"env.id": "Taxi-v4", "env.clip_rewards": True}),
    "compiled": ("apex", {"learner.compile_after": 50}),
}


def list_cases() -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the preset and overrides of every case, by name."""
    listing = subprocess.check_output([sys.executable, "-m", "qfleet", "presets"], text=True)
    presets = [line.split()[0] for line in listing.splitlines()]
    return {preset: (preset, {}) for preset in presets} | VARIANTS


def get_default_overrides(preset: str) -> dict[str, Any]:
    """Return the overrides that make `preset` a short run with an environment."""
    if preset.startswith("atari/"):
        return COMMON_OVERRIDES | ATARI_OVERRIDES
    if "/" in preset:
        return COMMON_OVERRIDES | {"stop.return": None}
    if preset == "q-table":
        return COMMON_OVERRIDES | {"env.id": "FrozenLake-v1"}
    env_id = "Pendulum-v1" if preset in CONTINUOUS_ONLY else "CartPole-v1"
    return COMMON_OVERRIDES | {"env.id": env_id}


def compute_digest(run_directory: Path) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the last checkpoint's weights."""
    with np.load(max(run_directory.glob("checkpoints/*.npz"))) as checkpoint:
        return hashlib.sha256(checkpoint["weights"].tobytes()).hexdigest()[:16]


def print_digests(output_directory: Path) -> None:
    """Train every case in a subdirectory of `output_directory`, and print one line for each."""
    for name, (preset, overrides) in list_cases().items():
        run_directory = output_directory / name.replace("/", "-")
        all_overrides = get_default_overrides(preset) | overrides
        run = qfleet.train(preset, all_overrides, run_directory, quiet=True)
        print(f"{name:<22}{run.updates:>6} updates  {compute_digest(run_directory)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_digests(Path(sys.argv[1] if sys.argv[1:] else temporary_directory))
