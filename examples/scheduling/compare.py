"""Compares an exported policy with a heuristic, on the same episodes. It needs no qfleet.

python compare.py FILE.onnx
"""

import sys

import numpy as np
import onnxruntime
from workshop import JOBS_PER_EPISODE, Workshop, compute_finish_times

EPISODE_COUNT = 500

session = onnxruntime.InferenceSession(sys.argv[1])


def select_learned_action(observation, mask):
    """Run the ONNX model on a batch of one."""
    inputs = {
        "observation.backlog": observation["backlog"],
        "observation.job.family": observation["job"]["family"],
        "observation.job.minutes": observation["job"]["minutes"],
        "observation.tooling": observation["tooling"],
        "action_mask": mask,
    }
    batch = {name: np.array([value]) for name, value in inputs.items()}
    (actions,) = session.run(["action"], batch)
    return actions[0]


def select_earliest_finish(observation, mask):
    """Return the legal machine that would finish the job first."""
    return np.where(mask, compute_finish_times(observation), np.inf).argmin()


def measure_flow_time(policy):
    """Return the mean number of minutes from a job's arrival to its completion."""
    env = Workshop()
    flow_times = []
    for seed in range(EPISODE_COUNT):
        observation, _ = env.reset(seed=seed)
        for _ in range(JOBS_PER_EPISODE):
            observation, reward, *_ = env.step(policy(observation, env.action_masks()))
            flow_times.append(-reward)
    return np.mean(flow_times)


policies = {"earliest_finish": select_earliest_finish, "learned": select_learned_action}
for name, policy in policies.items():
    print(f"{name}: {measure_flow_time(policy):.2f} minutes a job")
