import numpy as np
import pytest
import torch

from tests.support.components import set_constant_output
from tests.support.updaters import create_continuous_env, create_transition_batch, create_updater


def test_naf_updater_predicts_a_quadratic_and_bootstraps_from_the_target_value():
    updater = create_updater(create_continuous_env, "naf")
    set_constant_output(updater.network, [5.0])
    set_constant_output(updater.target, [4.0])
    # L is [[1, 0], [2, 3]]: the diagonal is exponentiated, and the 7 above it is unused.
    updater.network.cholesky_layer.bias.data.copy_(torch.tensor([0, 7, 2, np.log(3)]))
    batch = create_transition_batch([1.0, 1.0], [0.5, 0.0], action=[[1.0, 1.0]] * 2)
    result = updater.compute_step(batch)
    assert result.metrics["q"].tolist() == pytest.approx([-4, -4])
    assert result.target_statistics["target"].ravel().tolist() == [3, 1]
