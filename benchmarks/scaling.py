"""The environment pool on a slow environment, and the servers' capacity under load.

Usage: python -m benchmarks.scaling [--list] [GROUP...]
"""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import psutil
import yaml

import qfleet
from benchmarks.baselines.harness import measure_rate
from benchmarks.commands import fit_step_rate
from benchmarks.components import (
    Overrides,
    collect_messages,
    count_transitions,
    prepare_replay_plan,
)
from benchmarks.groups import Group, run_groups
from benchmarks.ray_servers import start_buffer_server, start_coordinator
from benchmarks.tables import print_header, print_row
from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray.connection import connect_to_ray
from qfleet.runners.ray.messages import ActorHandle, ObjectRef, SyncRequest
from qfleet_core.data.messages import PriorityUpdate, Sample
from tests.support.processes import wait_until
from tests.support.runs import read_json, read_metric_lines, run_cli

ENV_STEP_SECONDS = 0.03
TRAINING_SECONDS = 20
WARMUP_SECONDS = 3
STARTUP_SECONDS = 120
CLIENT_COUNT = 16
LOAD_SECONDS = 4
BATCH_SIZE = 512
POOL_CASES = {
    "`apex`, Ray": ("apex", {}),
    "`ppo`, Ray": ("ppo", {}),
    "`apex`, local": ("apex", {"runner": "local"}),
    "`apex`, Ray, `actors.envs=64`": ("apex", {"actors.envs": 64}),
}


class SlowEnv(gymnasium.Wrapper):
    """An Acrobot that sleeps for `ENV_STEP_SECONDS` in each step."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Acrobot-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(ENV_STEP_SECONDS)
        return self.env.step(action)


def measure_worker_megabytes() -> float:
    """Return the largest proportional set size among this process's environment workers."""
    processes = psutil.Process().children(recursive=True)
    workers = [p for p in processes if "qfleet_actors.envs.pool" in " ".join(p.cmdline())]
    return max(worker.memory_full_info().pss for worker in workers) / 1e6


def print_pool_row(label: str, preset: str, overrides: Overrides, instance_rate: float) -> None:
    settings = overrides | {"env.id": SlowEnv, "metrics.seconds": 0.1, "steps": 10**6}
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as executor:
        training = executor.submit(qfleet.train, preset, settings, directory, quiet=True)
        status_path = Path(directory, "status.json")
        wait_until(
            lambda: training.done() or read_json(status_path).get("seconds", 0) > TRAINING_SECONDS,
            STARTUP_SECONDS + TRAINING_SECONDS,
        )
        megabytes = measure_worker_megabytes()
        run_cli("stop", directory)
        lines = read_metric_lines(training.result())
        env_count = yaml.safe_load(Path(directory, "config.yaml").read_text())["actors"]["envs"]
    rate = fit_step_rate(lines, WARMUP_SECONDS, TRAINING_SECONDS)
    speedup = rate / instance_rate
    cells = [env_count, f"{rate:,.0f}", f"{speedup:.1f}×", f"{speedup / env_count:.0%}"]
    print_row(label, *cells, f"{megabytes:.0f}")


def print_pool_scaling() -> None:
    env = SlowEnv()
    env.reset(seed=0)
    instance_rate = measure_rate(lambda: env.step(0), seconds=2)
    print_header("Run", "Instances", "Steps/s", "Of one instance", "Of linear", "MB per worker")
    for label, (preset, overrides) in POOL_CASES.items():
        print_pool_row(label, preset, overrides, instance_rate)


def measure_call_rate(
    submit_call: Callable[[], ObjectRef], handle_result: Callable[[Any], None] = lambda _: None
) -> float:
    """Return the calls per second of `CLIENT_COUNT` clients that each keep one call pending."""
    import ray

    pending_calls = [submit_call() for _ in range(CLIENT_COUNT)]
    call_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < LOAD_SECONDS:
        (completed_call,), pending_calls = ray.wait(pending_calls)
        handle_result(ray.get(completed_call))
        pending_calls.append(submit_call())
        call_count += 1
    rate = call_count / (time.perf_counter() - start_time)
    ray.get(pending_calls)
    return rate


def print_shard_load(preset: str, coordinator: ActorHandle) -> None:
    overrides = {"algorithm.batch_size": BATCH_SIZE, "replay.shards": 1}
    plan = prepare_replay_plan(preset, overrides, capacity=100_000)
    message = collect_messages(plan)[0]
    server = start_buffer_server(plan, coordinator)
    priority_updates = []

    def set_priority_updates(sample: Sample) -> None:
        priority_updates[:] = [PriorityUpdate(sample.keys, sample.data.weight)]

    insert_rate = measure_call_rate(lambda: server.insert.remote(message))
    sample_rate = measure_call_rate(
        lambda: server.sample.remote(priority_updates, 0, None), set_priority_updates
    )
    for name, rate, transitions_per_call in (
        ("inserts", insert_rate, count_transitions(message)),
        ("samples", sample_rate, plan.shard.batches_per_sample * BATCH_SIZE),
    ):
        rates = f"{rate:,.0f} calls/s, {rate * transitions_per_call:,.0f} transitions/s"
        print(f"{preset} shard, {name}: {rates}", flush=True)


def print_server_load() -> None:
    with connect_to_ray(3):
        coordinator = start_coordinator()
        status = WorkerStatus(Role.ACTOR, 0, {"env_steps": 0})
        request = SyncRequest(status, known_weights_version=0)
        rate = measure_call_rate(lambda: coordinator.synchronize.remote(request))
        print(f"coordinator: {rate:,.0f} calls/s", flush=True)
        for preset in ("cartpole/apex", "atari/apex"):
            print_shard_load(preset, coordinator)


GROUPS = [
    Group("pool", len(POOL_CASES) * (STARTUP_SECONDS + TRAINING_SECONDS), print_pool_scaling),
    Group("load", STARTUP_SECONDS + 5 * LOAD_SECONDS, print_server_load),
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__)
