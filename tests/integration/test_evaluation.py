"""`qfleet eval`: its result and its video."""

import imageio.v2 as imageio
import pytest

import qfleet
from qfleet.evaluation.evaluate import evaluate
from tests.support.components import create_actor, create_plan
from tests.support.envs import ScriptedEnv
from tests.support.runs import STORED_DIRECTORY
from tests.support.stored_runs import save_actor_as_run


@pytest.mark.parametrize(("max_steps", "episode_return", "cut"), [(3, 4, 0), (2, 2, 5)])
def test_evaluate_with_step_limit_reports_unclipped_returns_and_truncations(
    tmp_path, max_steps, episode_return, cut
):
    plan = create_plan(
        ScriptedEnv,
        env__kwargs={"rewards": [5, -3, 2]},
        env__clip_rewards=True,
        eval__max_steps=max_steps,
    )
    run = save_actor_as_run(tmp_path, create_actor(plan))
    assert evaluate(run, episodes=5, seed=0, video=None) == {
        "mean_return": episode_return,
        "interval": None,  # The episodes are identical.
        "cut": cut,
        "failed": 0,
        "info": {},
        "returns": [episode_return] * 5,
    }


@pytest.mark.parametrize(
    ("preset", "file_name"), [("catch/q-table", "a.gif"), ("cartpole/a2c", "a.mp4")]
)
def test_evaluate_with_video_records_episode_without_display(tmp_path, preset, file_name):
    run = qfleet.train(preset, {"runner": "local", "steps": 600}, tmp_path / "run", quiet=True)
    evaluate(run, episodes=2, seed=0, video=tmp_path / file_name)
    frames = imageio.mimread(tmp_path / file_name, memtest=False)
    assert len(frames) >= 9
    assert (frames[0] != frames[-1]).any()


@pytest.mark.parametrize("file_name", ["a.avi", "missing/a.mp4"])
def test_evaluate_with_unsuitable_video_path_raises_usage_error(tmp_path, file_name):
    with pytest.raises(qfleet.UsageError, match=r"--video should be an \.mp4 or \.gif file"):
        evaluate(STORED_DIRECTORY / "format-1", episodes=1, seed=0, video=tmp_path / file_name)
