"""A scheduling environment: assign each arriving job to one of three machines.

The reward is minus the job's flow time: the minutes from its arrival to its completion. A machine
must be retooled before a job of another family. A machine whose backlog is over the limit is
masked, unless its backlog is the shortest.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

MACHINE_COUNT = 3
FAMILY_COUNT = 3
JOBS_PER_EPISODE = 40
MACHINE_SPEEDS = np.array([1.3, 1.0, 0.7])
RETOOLING_MINUTES = 12
MAX_BACKLOG_MINUTES = 90


class Workshop(gymnasium.Env):
    action_space = Discrete(MACHINE_COUNT)
    observation_space = Dict(
        {
            # The minutes of queued work of each machine.
            "backlog": Box(0, np.inf, (MACHINE_COUNT,)),
            # The job family for which each machine is set up.
            "tooling": MultiDiscrete([FAMILY_COUNT] * MACHINE_COUNT),
            "job": Dict({"family": Discrete(FAMILY_COUNT), "minutes": Box(0, 20, (1,))}),
        }
    )

    def __init__(self, minutes_between_jobs=5.0):
        self.minutes_between_jobs = minutes_between_jobs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.backlog = np.zeros(MACHINE_COUNT)
        self.tooling = self.np_random.permutation(FAMILY_COUNT)
        self.job_count = 0
        self.retooling_count = 0
        self.sample_job()
        return self.get_observation(), {}

    def step(self, machine):
        if not self.action_masks()[machine]:
            raise ValueError(f"the backlog of machine {machine} is over the limit")
        self.backlog[machine] = compute_finish_times(self.get_observation())[machine]
        self.retooling_count += self.tooling[machine] != self.job_family
        self.tooling[machine] = self.job_family
        self.job_count += 1
        reward = -self.backlog[machine]

        elapsed_minutes = self.np_random.exponential(self.minutes_between_jobs)
        self.backlog = np.maximum(self.backlog - elapsed_minutes, 0)
        self.sample_job()
        # Jobs would keep arriving, so the episode's end is a truncation, not a termination.
        truncated = self.job_count == JOBS_PER_EPISODE
        info = {"retoolings": self.retooling_count}
        return self.get_observation(), reward, False, truncated, info

    def action_masks(self):
        """Return which machines may take the job. qfleet calls a method of this name."""
        return self.backlog <= max(MAX_BACKLOG_MINUTES, self.backlog.min())

    def sample_job(self):
        self.job_family = self.np_random.integers(FAMILY_COUNT)
        self.job_minutes = self.np_random.uniform(2, 16)

    def get_observation(self):
        job = {"family": self.job_family, "minutes": np.float32([self.job_minutes])}
        return {"backlog": np.float32(self.backlog), "tooling": self.tooling.copy(), "job": job}


def compute_finish_times(observation):
    """Return the minutes after which each machine would finish the job."""
    job = observation["job"]
    retooling_minutes = RETOOLING_MINUTES * (observation["tooling"] != job["family"])
    return observation["backlog"] + retooling_minutes + job["minutes"] / MACHINE_SPEEDS
