"""Catch, a small environment for examples and tests. It is registered as `qfleet/Catch-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

ENV_ID = "qfleet/Catch-v0"
RENDER_SCALE = 24


class Catch(gymnasium.Env):
    """A ball falls from a random column, and a paddle moves left (0), stays (1) or moves right (2).

    The reward is 1 for a catch and -1 for a miss.

    Args:
        observation: "state" for the index of the state, or "pixels" for an image.
        rows: The height of the grid.
        columns: The width of the grid.
        render_mode: "rgb_array", "ansi" or None.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        observation: str = "state",
        rows: int = 10,
        columns: int = 5,
        render_mode: str | None = None,
    ) -> None:
        if observation not in ("state", "pixels"):
            raise ValueError(f"observation must be 'state' or 'pixels', not {observation!r}")
        if rows < 2 or columns < 1:
            raise ValueError(f"Catch needs at least 2 rows and 1 column, not {rows} and {columns}")
        self.rows = rows
        self.columns = columns
        self.render_mode = render_mode
        self.uses_pixels = observation == "pixels"
        self.action_space = Discrete(3)
        if self.uses_pixels:
            self.observation_space = Box(0, 255, (rows, columns, 1), np.uint8)
        else:
            self.observation_space = Discrete(rows * columns * columns)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Put the ball in a random column of the top row, and the paddle in the center."""
        super().reset(seed=seed)
        self.ball_row = 0
        self.ball_column = int(self.np_random.integers(self.columns))
        self.paddle_column = self.columns // 2
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Move the paddle and the ball. The last step's `info` has `caught`."""
        self.paddle_column = min(max(self.paddle_column + int(action) - 1, 0), self.columns - 1)
        self.ball_row += 1
        if self.ball_row < self.rows - 1:
            return self._get_observation(), 0.0, False, False, {}
        caught = self.paddle_column == self.ball_column
        return self._get_observation(), 1.0 if caught else -1.0, True, False, {"caught": caught}

    def render(self) -> Any:
        """Return the grid as text or as an RGB image, as `render_mode` says."""
        screen = self._draw_screen()
        if self.render_mode == "ansi":
            return "\n".join("".join("#" if cell else "." for cell in row) for row in screen)
        if self.render_mode == "rgb_array":
            return screen.repeat(RENDER_SCALE, 0).repeat(RENDER_SCALE, 1).repeat(3, 2)
        return None

    def _get_observation(self) -> Any:
        if self.uses_pixels:
            return self._draw_screen()
        return (self.ball_row * self.columns + self.ball_column) * self.columns + self.paddle_column

    def _draw_screen(self) -> np.ndarray:
        screen = np.zeros((self.rows, self.columns, 1), np.uint8)
        screen[self.ball_row, self.ball_column] = 255
        screen[-1, self.paddle_column] = 255
        return screen


gymnasium.register(ENV_ID, f"{__name__}:Catch")
