"""Lets an environment with a `Dict` or `Tuple` action space take qfleet's flat actions."""

from typing import Any

import gymnasium

from qfleet_actors.envs.space_conversion import convert_action_space


class FlatActionWrapper(gymnasium.ActionWrapper):
    """Converts each action with `ActionSpec.unflatten_action`. It keeps the `action_space`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._action_spec = convert_action_space(env.action_space)

    def action(self, action: Any) -> Any:
        """Return the nested form of the vector `action`."""
        return self._action_spec.unflatten_action(action)
