"""The `init` setting, which starts a new run from another run's weights."""

import logging
from dataclasses import replace

import torch
from torch import nn

from qfleet.inference.model import load_network
from qfleet.storage.run_directory import open_run_directory
from qfleet_core.algorithms.base import build_network
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.errors import UsageError
from qfleet_core.networks.normalizer import ObservationNormalizer
from qfleet_core.optim.flat_weights import FlatWeights
from qfleet_core.run_plan import RunPlan

logger = logging.getLogger("qfleet")

# The inherited statistics count as at most this many observations, so that they can adapt.
MAX_INHERITED_OBSERVATIONS = 10_000


def create_warm_start_state(plan: RunPlan, source_location: str) -> LearnerState:
    """Return a learner state with the best weights of the run at `source_location`.

    A tensor whose name or shape differs keeps its random initialization.

    Raises:
        UsageError: If the two networks have different classes, or no parameter in common.
    """
    directory = open_run_directory(source_location)
    source_weights = directory.checkpoints.load_policy_weights()
    source = load_network(directory.read_config(), directory.read_spec(), source_weights)
    network = build_network(plan.config, plan.spec, torch.Generator().manual_seed(plan.config.seed))
    source_tensors = source.state_dict()
    tensors = network.state_dict()
    matching = {
        name: source_tensors[name]
        for name, tensor in tensors.items()
        if name in source_tensors and source_tensors[name].shape == tensor.shape
    }
    has_matching_parameter = any(name in matching for name, _ in network.named_parameters())
    if type(source) is not type(network) or not has_matching_parameter:
        raise UsageError(f"init: the network of {source_location} is of another kind or size")
    if new_names := sorted(tensors.keys() - matching.keys()):
        logger.warning("init: %s changed shape, and will be reinitialized", ", ".join(new_names))
    network.load_state_dict(matching, strict=False)

    statistics = None
    checkpoint = directory.checkpoints.load_latest_checkpoint()
    if checkpoint and _get_normalizer_size(source) == _get_normalizer_size(network):
        statistics = checkpoint.state.learner.observation_statistics
    if statistics:
        statistics = replace(statistics, count=min(statistics.count, MAX_INHERITED_OBSERVATIONS))
    return LearnerState(FlatWeights(network).get_weights(0), observation_statistics=statistics)


def _get_normalizer_size(network: nn.Module) -> int:
    normalizers = [m for m in network.modules() if isinstance(m, ObservationNormalizer)]
    return len(normalizers[0].mean) if normalizers else 0
