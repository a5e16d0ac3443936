import numpy as np

from qfleet_actors.envs.batching import create_batched_env
from qfleet_core.settings import EnvSettings


def test_atari_env_by_default_returns_one_grayscale_frame_for_four_emulator_frames():
    envs = create_batched_env(EnvSettings(id="ALE/Pong-v5", stack=4), 1)
    assert envs.spec.inputs["image0"].shape == (84, 84, 1)
    _, first_info = envs.env.reset(seed=0)
    first_frame_number = first_info["episode_frame_number"][0]
    for _ in range(100):
        *_, info = envs.env.step(np.array([0]))
    assert info["episode_frame_number"][0] - first_frame_number == 400


def test_atari_env_by_default_does_not_clip_rewards():
    envs = create_batched_env(EnvSettings(id="ALE/SpaceInvaders-v5"), 1)
    envs.reset(0)
    assert max(envs.step(np.array([1])).reward[0] for _ in range(200)) >= 5
