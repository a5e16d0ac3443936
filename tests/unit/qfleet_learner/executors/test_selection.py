from dataclasses import replace

import pytest
import torch

from qfleet_core.acceleration.cuda_graph import CudaGraphExecutor
from qfleet_core.acceleration.executors import EagerExecutor, RecordingExecutor
from qfleet_core.algorithm_settings import QSettings
from qfleet_core.algorithms.base import Algorithm
from qfleet_core.algorithms.q_learning import QPolicy, QUpdater
from qfleet_core.networks.q_network import QNetwork
from qfleet_core.run_plan import ResumeState
from qfleet_learner.executors.selection import get_compile_threshold, select_executor
from qfleet_learner.learner import Learner
from tests.support.components import create_plan
from tests.support.envs import ConstantEnv, create_noise_env
from tests.support.updaters import create_transition_batch


class CountingUpdater(QUpdater):
    """Reports the number of times that the Python code of `compute_step` has run."""

    call_count = 0

    def compute_step(self, batch):
        self.call_count += 1
        result = super().compute_step(batch)
        return result._replace(metrics={"call_count": batch.weight.sum() * self.call_count})


class VectorEncoder(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()

    def forward(self, inputs):
        return inputs["vector"]


DYNAMIC_ALGORITHM = Algorithm(QNetwork, QPolicy, CountingUpdater, QSettings)
STATIC_ALGORITHM = replace(DYNAMIC_ALGORITHM, static_step=True)


@pytest.mark.parametrize(
    ("name", "executor_class", "expected_counts"),
    [
        ("DYNAMIC_ALGORITHM", EagerExecutor, [1, 2, 3]),
        ("STATIC_ALGORITHM", RecordingExecutor, [1, 1, 1]),
    ],
)
def test_custom_algorithm_is_recorded_only_if_it_declares_static_step(
    name, executor_class, expected_counts
):
    settings = {"learner__device": "cpu", "learner__compile_after": None}
    learner = Learner(create_plan(ConstantEnv, algorithm__name=f"{__name__}:{name}", **settings))
    batch = create_transition_batch([1.0], [0.5])
    counts = [learner.updater.update(batch).metrics["call_count"].item() for _ in range(3)]
    assert type(learner.executor) is executor_class
    assert counts == expected_counts


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_select_executor_without_static_step_never_compiles_or_captures(device_type):
    plan = create_plan(algorithm__name=f"{__name__}:DYNAMIC_ALGORITHM", learner__compile_after=2)
    assert type(select_executor(plan, torch.device(device_type))) is EagerExecutor


@pytest.mark.parametrize(
    ("device_type", "executor_class"), [("cpu", RecordingExecutor), ("cuda", CudaGraphExecutor)]
)
def test_select_executor_for_static_step_compiles_only_a_long_run(device_type, executor_class):
    device = torch.device(device_type)
    assert type(select_executor(create_plan(steps=100_000), device)) is executor_class
    scheduled = select_executor(create_plan(steps=10_000_000), device)
    assert type(scheduled.initial_executor) is executor_class
    assert scheduled.compile_threshold == 20_000


@pytest.mark.parametrize(
    "settings",
    [{"env": create_noise_env}, {"network__encoder": f"{__name__}:VectorEncoder"}],
    ids=["large images", "custom encoder"],
)
def test_select_executor_for_large_images_or_custom_encoder_does_not_record(settings):
    plan = create_plan(steps=1000, **settings)
    assert type(select_executor(plan, torch.device("cpu"))) is EagerExecutor


def test_learner_with_injected_executor_does_not_select_one():
    plan = create_plan(ConstantEnv, algorithm__name=f"{__name__}:STATIC_ALGORITHM")
    plan.config.learner.device = "cpu"
    updater = Learner(plan, executor=EagerExecutor()).updater
    batch = create_transition_batch([1.0], [0.5])
    assert [updater.update(batch).metrics["call_count"].item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(100_000, None), (639_999, None), (640_000, 20_000), (10_000_000, 20_000)],
)
def test_compile_threshold_of_replay_run_needs_twice_as_many_updates(steps, expected):
    # A replay ratio of 8 and a batch size of 128 give one update for every 16 steps.
    assert get_compile_threshold(create_plan(steps=steps)) == expected


@pytest.mark.parametrize(
    ("runner", "update_count", "expected"),
    [("local", 30_000, 20_000), ("ray", 30_000, 50_000), ("ray", 70_000, None)],
)
def test_compile_threshold_after_resume_is_postponed_only_on_ray(runner, update_count, expected):
    plan = create_plan(runner=runner, steps=1_600_000)  # 100,000 updates.
    resumed_plan = replace(plan, start=ResumeState(updates=update_count))
    assert get_compile_threshold(resumed_plan) == expected
