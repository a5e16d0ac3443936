"""A whole project: entities, hybrid actions, demonstrations, a curriculum, MLflow and ONNX.

python marketplace.py [STEPS]

It writes to `runs/marketplace`, and needs the `export` extra and `mlflow`.
"""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import qfleet
from qfleet.loggers import MLflowLogger

DAY_COUNT = 12
INITIAL_STOCK = 4
MAX_BUYERS = 6
MAX_PRICE = 100
# How far a buyer's limit may be from the estimate, by level. Evaluation uses the last.
ESTIMATE_ERRORS = (0, 5, 10)
DEFAULT_STEPS = 150_000


class Marketplace(gymnasium.Env):
    """Each day, offer one of a few items at a price, or wait for better buyers."""

    observation_space = Dict(
        buyers=Sequence(Box(0, MAX_PRICE, (1,))), stock_and_days=Box(0, DAY_COUNT, (2,))
    )
    action_space = Dict(offer=Discrete(2), price=Box(0, MAX_PRICE, (1,)))
    estimate_error = ESTIMATE_ERRORS[-1]

    def set_estimate_error(self, error):
        """Set how far a buyer's limit may be from the observed estimate."""
        self.estimate_error = error

    def reset(self, *, seed=None, options=None):
        """Start a season."""
        super().reset(seed=seed)
        self.stock, self.days_left = INITIAL_STOCK, DAY_COUNT
        return self._draw_buyers(), {}

    def step(self, action):
        """Earn the price if it is offered and any buyer accepts it."""
        errors = self.estimate_error * self.np_random.uniform(-1, 1, self.estimates.shape)
        price = float(action["price"][0])
        is_sold = bool(action["offer"] and (self.estimates + errors).max() >= price)
        self.stock -= is_sold
        self.days_left -= 1
        return self._draw_buyers(), price * is_sold, not (self.stock and self.days_left), False, {}

    def _draw_buyers(self):
        count = self.np_random.integers(1, MAX_BUYERS + 1)
        self.estimates = self.np_random.uniform(0, MAX_PRICE, (count, 1)).astype(np.float32)
        counters = np.float32([self.stock, self.days_left])
        return {"buyers": tuple(self.estimates), "stock_and_days": counters}


class Curriculum(qfleet.Callback):
    """Makes the estimates less accurate after each evaluation."""

    def on_start(self, run):
        """Begin with exact estimates, unless the run is resumed."""
        if not run.env_calls:
            run.call_envs("set_estimate_error", ESTIMATE_ERRORS[0])

    def on_evaluation(self, run, evaluation):
        """Go to the next level, if there is one."""
        if len(run.env_calls) < len(ESTIMATE_ERRORS):
            run.call_envs("set_estimate_error", ESTIMATE_ERRORS[len(run.env_calls)])


def select_heuristic_action(observation):
    """Always offer, at the buyers' mean estimate."""
    return {"offer": 1, "price": np.mean(observation["buyers"], axis=0)}


def load_onnx_policy(path):
    """Return a function from an observation to an action, which needs only ONNX Runtime."""
    session = onnxruntime.InferenceSession(path)

    def select_action(observation):
        buyers = np.zeros((1, MAX_BUYERS, 2), np.float32)
        for index, estimate in enumerate(observation["buyers"]):
            buyers[0, index] = [*estimate, 1]
        counters = observation["stock_and_days"][None]
        inputs = {"observation.buyers": buyers, "observation.stock_and_days": counters}
        offers, prices = session.run(["action.offer", "action.price"], inputs)
        return {"offer": offers[0], "price": prices[0]}

    return select_action


def record_episode(select_action, seed):
    """Return one episode, in the form of a demonstration."""
    env = Marketplace()
    observations = [env.reset(seed=seed)[0]]
    actions, rewards, terminations = [], [], [False]
    while not terminations[-1]:
        actions.append(select_action(observations[-1]))
        observation, reward, terminated, _, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
        terminations.append(terminated)
    return {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "terminations": terminations[1:],
        "truncations": [False] * len(rewards),
    }


def compute_mean_return(select_action):
    """Return the mean over 500 episodes that are not among the demonstrations."""
    return np.mean([sum(record_episode(select_action, s)["rewards"]) for s in range(1000, 1500)])


if __name__ == "__main__":
    directory = Path("runs/marketplace").absolute()
    directory.mkdir(parents=True, exist_ok=True)
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_STEPS
    run = qfleet.train(
        "ppo",
        {"env.id": Marketplace, "env.max_entities": MAX_BUYERS, "steps": steps},
        directory / "run",
        quiet=True,
        callbacks=[Curriculum(), MLflowLogger("marketplace", f"sqlite:///{directory}/mlflow.db")],
        demonstrations=[record_episode(select_heuristic_action, seed) for seed in range(20)],
    )
    for arguments in (["report", run, "--out", "report.html"], ["export", run, "policy.onnx"]):
        command = [sys.executable, "-m", "qfleet", *arguments]
        subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, check=True)
    heuristic_return = compute_mean_return(select_heuristic_action)
    onnx_return = compute_mean_return(load_onnx_policy(directory / "policy.onnx"))
    print(f"heuristic {heuristic_return:.0f}, ONNX policy {onnx_return:.0f}")
    print(
        "the policy beats the heuristic"
        if onnx_return > heuristic_return
        else "it needs more steps"
    )
