"""A learner on a GPU must compute what it computes eagerly, and on a CPU."""

import gc

import numpy as np
import pytest
import torch

from qfleet_core.acceleration.cuda_graph import WARMUP_CALLS, CudaGraphExecutor
from qfleet_core.acceleration.executors import EagerExecutor
from qfleet_core.algorithms.off_policy import VALUE_STATISTICS_PERIOD
from qfleet_learner.learner import Learner
from tests.support.components import collect_first_sample, copy_sample, create_actor, create_plan
from tests.support.runs import run_training
from tests.support.updaters import SMALL_REPLAY_SETTINGS, run_learner

pytestmark = pytest.mark.gpu

CASES = [
    {},
    {"preset": "c51"},
    {"env": "CliffWalking-v1", "preset": "q-table"},
    *({"env": "Pendulum-v1", "preset": name} for name in ("naf", "q-sampling", "q-ascent")),
]


@pytest.fixture(autouse=True)
def collect_garbage():
    """Free the CUDA graphs of earlier tests now, rather than during this test's capture."""
    gc.collect()


@pytest.mark.parametrize("compile_after", [None, 6])
@pytest.mark.parametrize("settings", CASES, ids=str)
def test_captured_step_on_gpu_gives_the_priorities_of_the_cpu(settings, compile_after):
    settings = SMALL_REPLAY_SETTINGS | settings
    settings |= {"learner__mixed_precision": False, "replay__prioritized": True}
    cpu_plan = create_plan(learner__device="cpu", **settings)
    sample = collect_first_sample(cpu_plan)
    _, expected = run_learner(cpu_plan, sample)
    gpu_plan = create_plan(learner__device="cuda", learner__compile_after=compile_after, **settings)
    learner, priorities = run_learner(gpu_plan, sample)
    if compile_after:
        assert learner.executor.is_compiled
    else:
        assert isinstance(learner.executor, CudaGraphExecutor)
    assert np.median(np.abs(np.subtract(priorities, expected))) < 0.01 * np.mean(expected)


@pytest.mark.parametrize("preset", ["apex", "rainbow", "ppo"])
def test_cuda_graph_executor_gives_the_weights_of_eager_execution(preset):
    plan = create_plan(preset=preset, learner__device="cuda")
    sample = collect_first_sample(plan)
    weights = []
    for executor in (CudaGraphExecutor(), EagerExecutor()):
        learner = Learner(plan, executor=executor)
        for _ in range(6):
            learner.learn_from_sample(copy_sample(sample), 0)
        weights.append(learner.get_weights().values)
    if plan.buffer_type.is_replay:  # The value head's rescaling has been captured and replayed too.
        assert learner.update_count >= (WARMUP_CALLS + 2) * VALUE_STATISTICS_PERIOD
    np.testing.assert_allclose(*weights, atol=1e-3, rtol=1e-3)


def test_learner_restored_on_gpu_continues_the_cuda_random_stream():
    plan = create_plan(preset="noisy-dqn", learner__device="cuda", **SMALL_REPLAY_SETTINGS)
    learner, _ = run_learner(plan, collect_first_sample(plan))
    state = learner.get_state()
    expected = torch.randn(8, device="cuda")
    Learner(plan, state)
    assert torch.equal(torch.randn(8, device="cuda"), expected)


@pytest.mark.parametrize("preset", ["rainbow", "ppo"])
def test_train_on_images_with_gpu_mixed_precision_solves_catch(preset, tmp_path):
    settings = {"env__kwargs": {"observation": "pixels"}, "stop__return": 0.9, "steps": 200_000}
    run = run_training(tmp_path, "qfleet/Catch-v0", preset, learner__device="cuda", **settings)
    assert run.status == "solved"


def test_train_on_large_images_by_default_acts_and_caches_on_gpu_and_solves(tmp_path):
    settings = {"env__kwargs": {"observation": "pixels"}, "env__resize": [40, 40], "env__stack": 2}
    plan = create_plan("qfleet/Catch-v0", **settings)
    assert (plan.learner_device, plan.actor_device, plan.may_cache_frames) == ("cuda", "cuda", True)
    run = run_training(tmp_path, "qfleet/Catch-v0", stop__return=0.9, steps=400_000, **settings)
    assert run.status == "solved"


@pytest.mark.parametrize("preset", ["apex", "rainbow", "naf", "q-ascent", "ppo"])
def test_actor_on_gpu_collects_the_experience_of_the_cpu(preset):
    env = "CartPole-v1" if preset in ("apex", "rainbow") else "Pendulum-v1"
    segments = []
    for device in ("cpu", "cuda"):
        plan = create_plan(env, preset, actors__device=device, env__stack=2)
        segments.append(create_actor(plan).collect_segment(0).experience)
    np.testing.assert_allclose(segments[0].reward, segments[1].reward, atol=0.01)
