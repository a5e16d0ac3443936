import pytest
import torch
from torch import nn

from qfleet_core.acceleration.recorded_function import RecordedFunction
from qfleet_core.optim.flat_weights import FlatWeights, compute_flat_gradient


def train_noisy_network(wrap_function):
    """Return the outputs of five SGD steps, then the weights and the next random number."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))
    weights = FlatWeights(network).vector

    def take_step(batch, scale):
        prediction = network(batch["input"] + torch.randn(4, 3))
        total = torch.zeros(())  # It looks constant, but must be zeroed again in each call.
        total += (prediction - batch["target"]).square().mean()
        weights.sub_(scale * compute_flat_gradient(total, [*network.parameters()]))
        return {"loss": total.detach()}, prediction.detach()

    step = wrap_function(take_step)
    outputs = []
    for _ in range(5):
        batch = {"input": torch.randn(4, 3), "target": torch.randn(4, 1)}
        outputs.append(step(batch, torch.rand(()) / 10))
    return outputs, weights, torch.rand(())


def test_recorded_function_with_gradients_state_and_noise_matches_eager_bit_for_bit():
    expected = train_noisy_network(lambda function: function)
    torch.testing.assert_close(train_noisy_network(RecordedFunction), expected, atol=0, rtol=0)


def test_recorded_function_with_reordered_keys_matches_inputs_by_key():
    subtract = RecordedFunction(lambda inputs: inputs["a"] - inputs["b"])
    assert subtract({"a": torch.tensor(5), "b": torch.tensor(3)}) == 2
    assert subtract({"b": torch.tensor(1), "a": torch.tensor(7)}) == 6


def test_recorded_function_on_later_call_leaves_earlier_inputs_and_outputs_unchanged():
    double = RecordedFunction(lambda tensor: 2 * tensor)
    inputs = [torch.tensor(value) for value in (1, 2, 3)]
    outputs = [double(tensor) for tensor in inputs]
    assert inputs == [1, 2, 3]
    assert outputs == [2, 4, 6]


@pytest.mark.parametrize(
    "function",
    [lambda x: x * x.item(), lambda x: x if x > 0 else -x, lambda x: x.nonzero()],
    ids=["item", "branch", "nonzero"],
)
def test_recorded_function_that_reads_a_tensor_value_raises(function):
    with pytest.raises(RuntimeError, match=r"depends on a tensor's values.*static_step=False"):
        RecordedFunction(function)(torch.ones(1))
