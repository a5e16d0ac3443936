import pytest
import torch
from torch import nn

from qfleet_core.networks.recurrent import GRUCore, LSTMCore
from qfleet_core.settings import NetworkSettings

SIZE = 3


def create_core(core_class):
    torch.manual_seed(0)
    return core_class(2, 4, NetworkSettings(recurrent_size=SIZE)).requires_grad_(False)


def create_torch_cell(cell_class, core, gate_order):
    """Return torch's cell with the weights of `core`, whose gates it has in `gate_order`."""

    def reorder_gates(tensor):
        return tensor.unflatten(0, (-1, SIZE))[gate_order].flatten(0, 1)

    cell = cell_class(4, SIZE).requires_grad_(False)
    cell.weight_ih.copy_(reorder_gates(core.input_layer.weight))
    cell.bias_ih.copy_(reorder_gates(core.input_layer.bias))
    cell.weight_hh.copy_(reorder_gates(core.state_layer.weight))
    cell.bias_hh.zero_()
    return cell


def test_gru_core_matches_torch_cell():
    core = create_core(GRUCore)
    inputs, state = torch.randn(5, 2), torch.randn(5, SIZE)
    features, next_state = core(inputs, state)
    embedded = core.embedding(inputs)
    expected = create_torch_cell(nn.GRUCell, core, [1, 0, 2])(embedded, state)
    torch.testing.assert_close(next_state, expected)
    torch.testing.assert_close(features, torch.cat([embedded, expected], 1))


def test_lstm_core_matches_torch_cell():
    core = create_core(LSTMCore)
    inputs, state = torch.randn(5, 2), torch.randn(5, 2 * SIZE)
    cell = create_torch_cell(nn.LSTMCell, core, [1, 0, 3, 2])
    expected = cell(core.embedding(inputs), state.chunk(2, dim=1))
    torch.testing.assert_close(core(inputs, state)[1], torch.cat(expected, 1))


@pytest.mark.parametrize(("core_class", "state_size"), [(GRUCore, SIZE), (LSTMCore, 2 * SIZE)])
def test_unroll_sequences_with_episode_starts_matches_single_steps(core_class, state_size):
    core = create_core(core_class)
    inputs, state = torch.randn(5, 6, 2), torch.randn(5, state_size)
    continues = torch.rand(5, 6) < 0.7
    features, final_state = core.unroll_sequences(inputs, state, continues)
    for time in range(6):
        state[~continues[:, time]] = 0
        step_features, state = core(inputs[:, time], state)
        torch.testing.assert_close(features[:, time], step_features)
    torch.testing.assert_close(final_state, state)
