"""Environments with action masks, and with failures at exact steps."""

from gymnasium.spaces import Discrete

from tests.support.envs import ConstantEnv, ScriptedEnv, inject_failure


class MaskedEnv(ConstantEnv):
    """Has three actions, of which `mask` marks the legal ones. After 900 steps, none is legal."""

    def __init__(self, mask=(1, 0, 1)):
        super().__init__(action_space=Discrete(3))
        self.mask = mask

    def action_masks(self):
        return [0, 0, 0] if len(self.received_actions) == 900 else list(self.mask)


class FailingScriptedEnv(ScriptedEnv):
    """Has rewards 1, 2, 4, ... in each episode, and raises at step `at_step` of its lifetime."""

    def __init__(self, at_step, episode_length=100):
        super().__init__([2**exponent for exponent in range(episode_length)])
        self.remaining_steps = at_step
        self.close_count = 0

    def step(self, action):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            inject_failure("raise")
        return super().step(action)

    def close(self):
        self.close_count += 1
