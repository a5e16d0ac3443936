import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple

from qfleet_core.errors import UsageError
from tests.support.components import create_actor, create_plan
from tests.support.envs import ConstantEnv


def create_single_env_actor(env, **settings):
    return create_actor(create_plan(lambda: env, actors__envs=1, **settings))


def test_discrete_spaces_with_negative_start_are_offset_in_both_directions():
    env = ConstantEnv(Discrete(3, start=-1), Discrete(3, start=-1), observation=-1)
    actor = create_single_env_actor(env)
    assert actor.network.encoder(actor.collector.get_observation()).tolist() == [[1, 0, 0]]
    actor.collect_segment(0)
    assert set(np.ravel(env.received_actions)) == {-1, 0, 1}


@pytest.mark.parametrize("space_keys", ["ab", "ba"])
@pytest.mark.parametrize("observation", [{"a": 1, "b": 2}, {"b": 2, "a": 1}], ids=str)
def test_dict_observation_in_any_key_order_gives_the_same_vector(space_keys, observation):
    space = Dict([(key, Box(0, 9, ())) for key in space_keys])
    actor = create_single_env_actor(ConstantEnv(space, observation=observation))
    assert actor.collector.get_observation()["vector"].tolist() == [[[1, 2]]]


def test_image_with_preprocessing_settings_is_cropped_grayscaled_and_resized():
    image = np.zeros((3, 20, 30), np.uint8)
    image[1, 4:6, 7] = 200  # Green, in half of the area of the first output pixel.
    env = ConstantEnv(Box(0, 255, image.shape, np.uint8), observation=image)
    settings = {"env__crop": [4, 6, 10, 12], "env__grey": True, "env__resize": [5, 6]}
    actor = create_single_env_actor(env, env__stack=2, **settings)
    frames = actor.collector.get_observation()["image0"]
    assert frames.shape == (1, 2, 5, 6, 1)
    assert frames.dtype == torch.uint8
    assert frames[0, 1, 0, 0] == frames[0, 1].sum() == round(0.587 * 100)


@pytest.mark.parametrize(
    ("spaces", "settings", "message"),
    [
        (
            {"observation_space": Dict(log=Tuple([Discrete(2), Text(5)]))},
            {},
            r"observation\['log'\]\[1\] is Text",
        ),
        ({"action_space": Dict(a=Text(2))}, {}, "the action space is Text"),
        ({"action_space": Tuple([Discrete(400)] * 2)}, {}, "outputs to condition its parts"),
        ({"action_space": Box(0, np.inf, (1,))}, {"preset": "ppo"}, "needs finite bounds"),
        ({}, {"env__resize": [8, 8]}, "env.resize would be ignored"),
        (
            {"observation_space": Box(0, 255, (9, 9), np.uint8)},
            {"env__crop": [5, 0, 5, 5]},
            "env.crop must lie inside observation, which is 9×9",
        ),
        ({}, {"eval__kwargs": {"action_space": Discrete(5)}}, "eval.kwargs changes"),
    ],
)
def test_unusable_space_raises_with_the_cause(spaces, settings, message):
    with pytest.raises(UsageError, match=message):
        create_plan(ConstantEnv, env__kwargs=spaces, **settings)
