import torch

from qfleet_core.networks.layers import NoisyLinear, scale_factorized_noise


def test_noisy_linear_with_shared_or_per_input_noise_equals_perturbed_weights():
    torch.manual_seed(0)
    layer = NoisyLinear(3, 2, sigma=0.5)
    inputs = torch.randn(4, 3)
    noise = scale_factorized_noise(torch.randn(1, 5))
    input_noise, output_noise = noise[0].split([3, 2])
    weight = layer.weight + layer.weight_sigma * torch.outer(output_noise, input_noise)
    expected = inputs @ weight.T + layer.bias + layer.bias_sigma * output_noise
    torch.testing.assert_close(layer(inputs, noise), expected)
    torch.testing.assert_close(layer(inputs, noise.expand(4, 5)), expected)
