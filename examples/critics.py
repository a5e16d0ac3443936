"""One step of policy iteration: estimate a random policy's Q, then act greedily on it."""

import gymnasium
import numpy as np

import qfleet

GAMMA = 0.95
START_STATE = 0

env = gymnasium.make("FrozenLake-v1", max_episode_steps=10_000)
env.reset(seed=0)
rng = np.random.default_rng(0)
action_count = env.action_space.n


def run_episode(policy):
    """Return the (state, action, reward) of each step of one episode."""
    state, _ = env.reset()
    steps = []
    done = False
    while not done:
        action = policy(state)
        next_state, reward, terminated, truncated, _ = env.step(action)
        steps.append((state, action, reward))
        state = next_state
        done = terminated or truncated
    return steps


def select_random_action(state):
    return int(rng.integers(action_count))


random_episodes = [run_episode(select_random_action) for _ in range(20_000)]
critics = {}
for method in ("monte-carlo", "td"):
    critics[method] = qfleet.estimate_values(random_episodes, method, GAMMA)
    print(f"V(start) of the random policy, by {method}: {critics[method].v(START_STATE):.4f}")
random_critic = critics["td"]


def select_greedy_action(state):
    return max(range(action_count), key=lambda action: random_critic.q(state, action))


greedy_episodes = [run_episode(select_greedy_action) for _ in range(2_000)]
greedy_critic = qfleet.estimate_values(greedy_episodes, "td", GAMMA)
print(f"V(start) of the policy that is greedy on its Q: {greedy_critic.v(START_STATE):.4f}")

# The policy improvement theorem predicts this.
is_no_worse = all(
    value >= random_critic.v(state) for state, value in greedy_critic.state_values.items()
)
print(f"no worse in any state that it visits: {is_no_worse}")
