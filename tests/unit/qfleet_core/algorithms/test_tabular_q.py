import pytest
import torch

from tests.support.updaters import create_three_action_env, create_transition_batch, create_updater


def test_tabular_q_entry_sampled_twice_moves_as_in_two_updates():
    updater = create_updater(create_three_action_env, "q-table", algorithm__lr=0.5)
    updater.network.tables.data[0, 0, 0] = torch.tensor([0.0, 0.0, 4.0])
    batch = create_transition_batch([6.0, 6.0, 2.0], [0.5, 0.5, 0.0], action=[[0], [0], [1]])
    updater.take_step(batch)
    assert updater.network.tables.ravel().tolist() == [6, 1, 4]  # 3/4 of 8, and 1/2 of 2.


def test_tabular_q_with_two_tables_selects_with_one_and_evaluates_with_the_other():
    torch.manual_seed(0)
    settings = {"algorithm__lr": 1, "algorithm__double": True}
    updater = create_updater(create_three_action_env, "q-table", **settings)
    updater.network.tables.data[:, 0, 0] = torch.tensor([[1.0, 3.0, 2.0], [5.0, 4.0, 6.0]])
    updater.take_step(create_transition_batch([1.0] * 64, [0.5] * 64))
    assert updater.network.tables[:, 0, 0, 0].tolist() == pytest.approx([3, 2], abs=1e-4)
