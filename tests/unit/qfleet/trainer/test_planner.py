import pytest

from qfleet import UsageError
from qfleet.config.loader import load_config
from qfleet.system.resources import Resources
from qfleet.trainer.planner import prepare_run
from tests.support.components import create_plan


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env": "no_such_module:make"}, "No module named 'no_such_module'"),
        ({"env": "Pendulum-v1"}, "apex does not fit Pendulum-v1"),
        ({"env__kwargs": {"color": 1}}, "unexpected keyword argument 'color'"),
        ({"learner__device": "cuda:99"}, r"learner.device is cuda:99, but torch finds \d+ GPUs"),
    ],
)
def test_prepare_run_with_unusable_environment_or_device_names_cause(settings, message):
    with pytest.raises(UsageError, match=message):
        create_plan(**settings)


@pytest.mark.parametrize(
    ("overrides", "expected_threads", "shares_cores"),
    [({}, 4, True), ({"replay.ratio": None}, 1, False)],
)
def test_prepare_run_with_large_images_gives_learner_the_cores_of_rate_limited_actors(
    overrides, expected_threads, shares_cores
):
    settings = {"env.id": "tests.support.envs:create_noise_env", "replay.capacity": 5000}
    config = load_config("apex", settings | overrides)
    plan = prepare_run(config, Resources(cores=4, memory_bytes=10**10))
    assert plan.learner_threads == expected_threads
    assert plan.learner_shares_actor_cores == shares_cores
