import numpy as np
import torch

from tests.support.components import create_actor, create_plan
from tests.support.updaters import (
    create_constant_observation,
    create_three_action_env,
    create_transition_batch,
    create_updater,
)


def test_each_member_bootstraps_from_its_own_target():
    settings = {"algorithm__members": 2, "algorithm__prior_scale": 0}
    updater = create_updater(create_three_action_env, "bootstrapped-dqn", **settings)
    updater.target.members.output_layer.bias.data.copy_(torch.tensor([[2.0, 8, 4], [6, 0, 0]]))
    result = updater.compute_step(create_transition_batch([1.0, 3.0], [0.5, 0.0]))
    assert result.target_statistics["target"].flatten().tolist() == [5, 3, 4, 3]
    torch.testing.assert_close(result.priorities, torch.tensor([4.51, 3.01]))


def test_training_changes_no_prior_and_rescaling_changes_no_q_value():
    updater = create_updater(create_three_action_env, "bootstrapped-dqn")
    network = updater.network
    priors = [parameter.clone() for parameter in network.priors.parameters()]
    updater.update(create_transition_batch([1.0, 3.0], [0.5, 0.0]))
    assert all(map(torch.equal, priors, network.priors.parameters(), strict=True))
    q_values = network(create_constant_observation())
    assert q_values.std(0).min() > 0.1
    network.value_head.fit_targets(torch.tensor([10.0, 50.0]), [network.get_output_layer()], 0.5)
    torch.testing.assert_close(network(create_constant_observation()), q_values, atol=1e-4, rtol=0)


def test_policy_follows_one_member_until_its_episode_ends():
    plan = create_plan(create_three_action_env, "bootstrapped-dqn", exploration__base=0)
    actor = create_actor(plan)
    policy = actor.policy
    state = policy.reset_state(policy.create_initial_state(16), np.ones(16, bool))
    starts = np.arange(16) >= 8
    next_state = policy.reset_state(state, starts)
    is_changed = next_state["member"] != state["member"]
    assert (is_changed[~starts].any(), is_changed[starts].any()) == (False, True)
    with torch.inference_mode():
        actions = policy.act(create_constant_observation(16), next_state).action
        member_actions = actor.network(create_constant_observation()).argmax(3).flatten().numpy()
    assert actions.flatten().tolist() == member_actions[next_state["member"]].tolist()
