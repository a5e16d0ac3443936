"""Widens CartPole's initial angle as the policy improves. Evaluation keeps the widest."""

import gymnasium
import numpy as np

import qfleet

MAX_ANGLES = [0.05, 0.1, 0.15]
PROMOTION_RETURN = 80


class TiltedStart(gymnasium.Wrapper):
    max_angle = MAX_ANGLES[-1]

    def set_max_angle(self, max_angle):
        self.max_angle = max_angle

    def reset(self, *, seed=None, options=None):
        _, info = self.env.reset(seed=seed)
        self.unwrapped.state[2] = self.np_random.uniform(-self.max_angle, self.max_angle)
        return np.float32(self.unwrapped.state), info


class Curriculum(qfleet.Callback):
    def on_start(self, run):
        if not run.env_calls:  # A resumed run continues at its level.
            self.advance_level(run)

    def on_evaluation(self, run, evaluation):
        has_next_level = len(run.env_calls) < len(MAX_ANGLES)
        if has_next_level and evaluation["train_return"] > PROMOTION_RETURN:
            self.advance_level(run)

    def advance_level(self, run):
        max_angle = MAX_ANGLES[len(run.env_calls)]
        print(f"training with initial angles up to {max_angle}")
        run.call_envs("set_max_angle", max_angle)


if __name__ == "__main__":
    overrides = {"env.wrappers": [TiltedStart], "runner": "local", "steps": 25_000}
    overrides |= {"stop.return": None, "eval.every": 2_500, "eval.episodes": 2}
    qfleet.train("cartpole/ppo", overrides, quiet=True, callbacks=[Curriculum()])
