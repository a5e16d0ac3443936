"""The figures that need a GPU, in under 8 minutes.

Usage: python -m benchmarks.gpu [--list] [GROUP...]

Training runs are `qfleet train` commands, on Ray if it is installed. Without a GPU the same code
runs on the CPU, where Pong is not learned in the time allowed.
"""

import importlib.util
import math
import time
from collections.abc import Callable
from functools import cache, partial
from statistics import median

import torch

from benchmarks.baselines.harness import measure_rate
from benchmarks.commands import fit_step_rate, measure_time_to_score
from benchmarks.components import (
    collect_messages,
    create_filled_shard,
    learn_from_shard,
    prepare_replay_plan,
)
from benchmarks.data_path import measure_ale_rate
from benchmarks.groups import Group, run_groups
from benchmarks.tables import format_number, print_row
from qfleet.system.resources import count_cores
from qfleet_core.acceleration.cuda_graph import WARMUP_CALLS
from qfleet_learner.learner import Learner

HAS_GPU = torch.cuda.is_available()
RUNNER = "ray" if importlib.util.find_spec("ray") else "local"
BATCH_SIZE = 512
REPLAY_CAPACITY = 50_000
RATE_SECONDS = 2
PONG_SCORE = 19
PONG_SECONDS = 75
PONG_WARMUP_SECONDS = 10
STARTUP_SECONDS = 35
SMALL_PRESETS = ("cartpole/apex", "cartpole/ppo")
SMALL_SEEDS = (1, 2, 3)
SMALL_TIMEOUT_SECONDS = 12


def measure_update_rate(process_sample: Callable[[], None], batch_count: int) -> float:
    for _ in range(WARMUP_CALLS + 3 if HAS_GPU else 0):
        process_sample()
    start_time = time.perf_counter()
    sample_rate = measure_rate(process_sample, RATE_SECONDS)
    host_seconds = time.perf_counter() - start_time
    if HAS_GPU:
        torch.cuda.synchronize()
    return batch_count * sample_rate * host_seconds / (time.perf_counter() - start_time)


def print_learner_rates() -> None:
    """Compare the learner, with all its work on the host, with its captured step alone."""
    overrides = {"algorithm.batch_size": BATCH_SIZE, "learner.compile_after": None}
    plan = prepare_replay_plan("atari/apex", overrides | {"actors.envs": 16}, REPLAY_CAPACITY)
    shard = create_filled_shard(plan, collect_messages(plan))
    for has_cache in (False, True):
        plan.config.learner.frame_cache = has_cache
        learner = Learner(plan)
        process_sample = partial(learn_from_shard, learner, shard)
        rate = measure_update_rate(process_sample, plan.shard.batches_per_sample)
        print_row(f"Atari updates/s, learner.frame_cache={has_cache}", format_number(rate))
    batch = next(learner.batch_loader.load_batches(shard.sample(0)))
    step_rate = measure_update_rate(partial(learner.updater.take_step, batch), 1)
    print_row("Atari updates/s, the step alone", format_number(step_rate))


@cache
def get_ale_rate() -> float:
    cores = count_cores()
    rate = measure_ale_rate(env_count=4 * cores, thread_count=cores, clock=time.perf_counter)
    print_row(f"ALE's steps/s on {cores} cores", format_number(rate))
    return rate


def print_pong_results(preset: str, *overrides: str) -> None:
    ale_rate = get_ale_rate()
    arguments = [preset, *overrides, f"runner={RUNNER}", "seed=1", f"stop.seconds={PONG_SECONDS}"]
    lines = measure_time_to_score(arguments, STARTUP_SECONDS + PONG_SECONDS).metric_lines
    rate = fit_step_rate(lines, PONG_WARMUP_SECONDS, PONG_SECONDS)
    print_row(f"`{preset}` steps/s", f"{format_number(rate)}, {rate / ale_rate:.0%} of ALE's")
    scores = [(line["seconds"], line["eval_return"]) for line in lines if "eval_return" in line]
    seconds = next((seconds for seconds, score in scores if score >= PONG_SCORE), math.inf)
    best_score = max((score for _, score in scores), default=math.nan)
    label = f"`{preset}` training seconds to {PONG_SCORE}"
    print_row(label, f"{format_number(seconds)}; best {best_score:.1f}")


def print_small_network_times(preset: str) -> None:
    seconds: dict[str, list[float]] = {"auto": [], "cpu": []}
    for seed in SMALL_SEEDS:
        for device, times in seconds.items():
            arguments = [preset, "runner=local", f"seed={seed}", f"learner.device={device}"]
            times.append(measure_time_to_score(arguments, SMALL_TIMEOUT_SECONDS).seconds)
    for device, times in seconds.items():
        print_row(f"`{preset}` seconds, learner.device={device}", format_number(median(times)))


PONG_GROUP_SECONDS = STARTUP_SECONDS + PONG_SECONDS
SMALL_GROUP_SECONDS = 2 * len(SMALL_SEEDS) * SMALL_TIMEOUT_SECONDS
GROUPS = [
    Group("learner", 60, print_learner_rates),
    Group("apex", PONG_GROUP_SECONDS, partial(print_pong_results, "atari/apex", "replay.ratio=8")),
    Group("ppo", PONG_GROUP_SECONDS, partial(print_pong_results, "atari/ppo")),
    *(
        Group(f"small-{name}", SMALL_GROUP_SECONDS, partial(print_small_network_times, preset))
        for preset in SMALL_PRESETS
        for name in [preset.partition("/")[2]]
    ),
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, ["Figure", torch.cuda.get_device_name() if HAS_GPU else "CPU"])
