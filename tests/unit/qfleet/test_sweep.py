import pytest

import qfleet
from qfleet.sweep import create_trials, estimate_requirements, select_lane_gpus
from qfleet.system.resources import Resources
from qfleet.trainer.memory import TORCH_PROCESS_BYTES

RESOURCES = Resources(cores=8, memory_bytes=16_000_000_000)


def list_trial_locations(*assignments, learning_rates="[1e-3, 0.001, 3e-3]"):
    grids = [f"algorithm.lr={learning_rates}"]
    trials = create_trials("cartpole/apex", list(assignments), grids, 2, "out")
    return [trial.location for trial in trials]


def test_create_trials_with_repeated_value_returns_distinct_names_of_commit_51d11bb():
    assert list_trial_locations() == [
        "out/lr=0.001,seed=0-61bcf7e8",
        "out/lr=0.003,seed=0-7217f679",
        "out/lr=0.001,seed=1-61c41f1b",
        "out/lr=0.003,seed=1-cfced613",
    ]


def test_create_trials_with_more_steps_or_values_keeps_locations():
    assert list_trial_locations("steps=1e7") == list_trial_locations()
    extended_locations = list_trial_locations(learning_rates="[3e-3, 1e-3, 1e-2]")
    assert set(list_trial_locations()) < set(extended_locations)


def test_create_trials_with_other_fixed_setting_changes_every_location():
    assert set(list_trial_locations("algorithm.gamma=0.9")).isdisjoint(list_trial_locations())


def test_create_trials_with_seed_assignment_counts_seeds_from_it():
    trials = create_trials("cartpole/apex", ["seed=5"], [], 2, "out")
    assert [trial.arguments for trial in trials] == [
        ["cartpole/apex", "runner=local", "seed=5"],
        ["cartpole/apex", "runner=local", "seed=6"],
    ]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("algorithm.lr=1e-3", "needs a list"),
        ("algorithm.lr=[1e-3, fast]", "algorithm.lr is 'fast'"),
        ("algorithm.rl=[1]", "Did you mean algorithm.lr"),
        ("steps=[1, 2]", "both set and swept"),
        (f"algorithm.batch_size={list(range(1, 4000))}", "11,997 trials"),
    ],
    ids=["not-a-list", "invalid-value", "unknown-key", "set-and-swept", "too-many-trials"],
)
def test_create_trials_with_invalid_grid_raises_usage_error(grid, message):
    with pytest.raises(qfleet.UsageError, match=message):
        create_trials("cartpole/apex", ["steps=100"], [grid], 3, "out")


def test_estimate_requirements_with_several_trials_returns_largest():
    trials = create_trials("cartpole/ppo", ["actors.count=2"], ["runner=[local, ray]"], 1, "out")
    local = estimate_requirements(trials[:1], RESOURCES)
    assert (local.cores, local.gpus, local.memory_bytes // TORCH_PROCESS_BYTES) == (1, 0, 1)
    # On Ray: two actors, a learner and an evaluator with torch, and Ray, a queue and the driver.
    largest = estimate_requirements(trials, RESOURCES)
    assert (largest.cores, largest.gpus, largest.memory_bytes // TORCH_PROCESS_BYTES) == (3, 0, 6)


def test_estimate_requirements_raises_only_if_no_trial_can_start():
    trials = create_trials("ppo", [], ["env.id=[Missing-v0, CartPole-v1]"], 1, "out")
    assert estimate_requirements(trials, RESOURCES).cores == 1
    with pytest.raises(qfleet.UsageError, match="Missing"):
        estimate_requirements(trials[:1], RESOURCES)


def test_select_lane_gpus_gives_each_lane_its_own_visible_gpus():
    visible_ids = ["2", "3", "5", "7"]
    assert [select_lane_gpus(lane, 2, visible_ids) for lane in range(3)] == ["2,3", "5,7", "2,3"]
