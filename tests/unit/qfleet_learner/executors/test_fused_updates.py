import numpy as np
import pytest
import torch

from qfleet import RunError
from qfleet_core.acceleration.executors import EagerExecutor, RecordingExecutor
from qfleet_learner.learner import Learner
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor, create_plan
from tests.support.envs import create_noise_env


class CountingExecutor(RecordingExecutor):
    """Counts the calls of its functions, each of which would be one launch on a GPU."""

    call_count = 0

    def wrap_function(self, function):
        recorded = super().wrap_function(function)

        def call_function(*inputs):
            self.call_count += 1
            return recorded(*inputs)

        return call_function


def train_learner(plan, executor, fuses_updates, sample_count=6):
    learner = Learner(plan, executor=executor, fuses_updates=fuses_updates)
    actor = create_actor(plan)
    shard = ReplayShard(plan, 0)
    for _ in range(sample_count):
        shard.insert(actor.collect_segment(0))
        sample = shard.sample(0, learner.batch_loader.get_cache_position(0))
        for update in learner.learn_from_sample(sample, 0):
            shard.update_priorities(update)
    return learner


def create_small_plan(env="CartPole-v1", preset="apex", **settings):
    sizes = {"algorithm__batch_size": 4, "actors__envs": 2, "network__hidden": [8]}
    replay = {"replay__warmup": 1, "replay__ratio": None, "replay__capacity": 1000}
    return create_plan(env, preset, learner__device="cpu", **sizes, **replay, **settings)


@pytest.mark.parametrize(
    ("settings", "fused_sample_count"),
    [
        ({"algorithm__target_period": 40}, 4),
        ({"algorithm__target": "polyak", "env": "Pendulum-v1", "preset": "naf"}, 5),
        ({"preset": "rainbow"}, 0),
        (
            {
                "env": lambda: create_noise_env((40, 40)),
                "env__stack": 2,
                "learner__frame_cache": True,
                "algorithm__target_period": 32,
            },
            5,
        ),
    ],
    ids=["periodic target", "polyak target", "noisy", "frame cache"],
)
def test_fused_updates_give_the_state_of_separate_ones(settings, fused_sample_count):
    plan = create_small_plan(**settings)
    executors = [CountingExecutor(), CountingExecutor()]
    separate = train_learner(plan, executors[0], fuses_updates=False)
    fused = train_learner(plan, executors[1], fuses_updates=True)
    np.testing.assert_equal(fused.get_state().to_arrays(), separate.get_state().to_arrays())
    assert executors[0].call_count - executors[1].call_count == 15 * fused_sample_count


def test_learner_without_gpu_memory_names_the_settings_to_lower():
    class ExhaustedExecutor(EagerExecutor):
        def wrap_step(self, owner):
            def run_step(batch):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

            return run_step

    with pytest.raises(RunError, match=r"Lower algorithm\.batch_size.*allocate 2\.00 GiB"):
        train_learner(create_small_plan(), ExhaustedExecutor(), fuses_updates=False)
