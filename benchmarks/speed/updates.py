"""Updates per second, with the same network and batch size as the baselines."""

from collections.abc import Iterator

from benchmarks.components import (
    Overrides,
    collect_messages,
    create_filled_shard,
    get_plain_network_overrides,
    prepare_plan,
    prepare_replay_plan,
)
from benchmarks.groups import Group
from benchmarks.speed.baseline_processes import start_baselines
from benchmarks.speed.interleaving import LocalWorkload, compare_rates
from benchmarks.speed.results import Row
from qfleet_learner.learner import Learner
from tests.support.components import collect_first_sample

# Hidden sizes and batch size.
SHAPES = [([64, 64], 32), ([256, 256], 64)]
UNCOMPILED_SECONDS = 1.0
# For compiling on both sides, and for the rounds: a PPO call takes up to 2 seconds.
SECONDS_PER_ROW = 180


def create_dqn_workload(overrides: Overrides) -> tuple[Learner, LocalWorkload]:
    # The baselines' `train` never updates the target network either.
    plan = prepare_replay_plan("dqn", overrides | {"algorithm.target_period": 100_000}, 10_000)
    shard = create_filled_shard(plan, collect_messages(plan))
    learner = Learner(plan)
    return learner, LocalWorkload(
        lambda: learner.learn_from_sample(shard.sample(0), 0), plan.shard.batches_per_sample
    )


def create_ppo_workload(overrides: Overrides) -> tuple[Learner, LocalWorkload]:
    schedule = {"algorithm.rollout": 2048, "algorithm.epochs": 10, "algorithm.kl_stop": None}
    plan = prepare_plan("ppo", overrides | schedule)
    sample = collect_first_sample(plan)
    learner = Learner(plan)
    learner.learn_from_sample(sample, 0)
    updates_per_call = learner.update_count
    return learner, LocalWorkload(lambda: learner.learn_from_sample(sample, 0), updates_per_call)


WORKLOAD_FACTORIES = {"dqn": create_dqn_workload, "ppo": create_ppo_workload}


def measure_row(algorithm: str, hidden_sizes: list[int], batch_size: int) -> Row:
    create_workload = WORKLOAD_FACTORIES[algorithm]
    overrides = get_plain_network_overrides(hidden_sizes)
    overrides |= {"env.id": "CartPole-v1", "algorithm.batch_size": batch_size}
    learner, workload = create_workload(overrides | {"learner.compile_after": 0})
    network = "×".join(map(str, hidden_sizes))
    label = f"{algorithm.upper()} updates/s, {network}, batch {batch_size}"
    arguments = {"algorithm": algorithm, "hidden_sizes": hidden_sizes, "batch_size": batch_size}
    with start_baselines("update_rate", ["sbx", "sb3"], **arguments) as baselines:
        row = compare_rates(label, workload, baselines)
    if learner.executor.is_compiled:
        _, workload = create_workload(overrides | {"learner.compile_after": None})
        row.notes.append(f"{workload.measure_rate(UNCOMPILED_SECONDS):,.0f} before compiling")
    else:
        row.notes.append("compilation failed")
    return row


def measure_rows() -> Iterator[Row]:
    for algorithm in WORKLOAD_FACTORIES:
        for hidden_sizes, batch_size in SHAPES:
            yield measure_row(algorithm, hidden_sizes, batch_size)


GROUPS = [Group("updates", len(WORKLOAD_FACTORIES) * len(SHAPES) * SECONDS_PER_ROW, measure_rows)]
