"""Q-networks for continuous actions, which differ in how they maximize Q over actions."""

from abc import abstractmethod
from typing import cast

import torch
from torch import Tensor, nn

from qfleet_core.algorithm_settings import CEMSettings, GradientAscentSettings
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.layers import NoisyLinear
from qfleet_core.networks.mlp import MLP
from qfleet_core.networks.value_heads import OutputLayer, PopArtHead
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec


class ContinuousQNetwork(Network):
    """Q-values of actions in [-1, 1]. A state's features are computed once for all actions."""

    value_head: PopArtHead
    output_layer: NoisyLinear

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.encoder = ObservationEncoder(spec, config.network)
        self.value_head = PopArtHead()

    @abstractmethod
    def compute_features(self, observation: Tensors) -> Tensor:
        """Return the state features, of shape [batch, features]."""

    @abstractmethod
    def compute_q(self, features: Tensor, action: Tensor) -> Tensor:
        """Return the Q-value [batch, 1] of `action` [batch, action size], in reward units."""

    @abstractmethod
    def maximize_q(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best action [batch, action size] and its Q-value [batch, 1]."""

    def select_greedy_action(self, observation: Tensors) -> Tensor:
        """Return the action that `maximize_q` finds."""
        return self.maximize_q(self.compute_features(observation))[0]

    def compute_value(self, observation: Tensors) -> Tensor:
        """Return the Q-value that `maximize_q` finds."""
        return self.maximize_q(self.compute_features(observation))[1].squeeze(1)

    def get_output_layer(self) -> OutputLayer:
        """Return the layer that the value head rewrites when it rescales."""
        return OutputLayer.from_scalar_layer(self.value_head, self.output_layer)


class NAFNetwork(ContinuousQNetwork):
    """Normalized advantage functions (Gu et al., 2016, arXiv:1603.00748).

    Q = V - ½ |Lᵀ(a - μ)|², where L is lower triangular. Its maximum is V, at a = μ.
    """

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__(config, spec)
        self.action_size = spec.action.size
        self.mlp = MLP(self.encoder.output_size, self.encoder.hidden_sizes, config.network)
        feature_size = self.mlp.output_size
        self.output_layer = NoisyLinear(feature_size, 1).initialize_to_zero()
        self.action_layer = NoisyLinear(feature_size, self.action_size).initialize_to_zero()
        self.cholesky_layer = NoisyLinear(feature_size, self.action_size**2).initialize_to_zero()

    def compute_features(self, observation: Tensors) -> Tensor:
        """Return the last hidden layer."""
        return self.mlp(self.encoder(observation)).float()

    def compute_q(self, features: Tensor, action: Tensor) -> Tensor:
        """Return V plus the quadratic advantage."""
        entries = self.cholesky_layer(features).view(-1, self.action_size, self.action_size)
        cholesky = entries.tril(-1) + entries.diagonal(dim1=1, dim2=2).exp().diag_embed()
        offset = action - self.action_layer(features).tanh()
        output = self.output_layer(features) + compute_quadratic_advantage(cholesky, offset)
        return self.value_head(output)

    def maximize_q(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return μ and V."""
        return self.action_layer(features).tanh(), self.value_head(self.output_layer(features))

    def get_output_layer(self) -> OutputLayer:
        """Return the layer of V, and how to rescale the advantage with it."""
        return super().get_output_layer()._replace(scale_other_terms=self._scale_advantage)

    def _scale_advantage(self, factor: Tensor) -> None:
        """Multiply L by √factor. The layer gives the logarithms of its diagonal."""
        size = self.action_size
        is_diagonal = torch.eye(size, dtype=torch.bool, device=factor.device).flatten()
        multipliers = factor.sqrt().where(~is_diagonal, 1.0)
        self.cholesky_layer.weight.data.mul_(multipliers[:, None])
        self.cholesky_layer.bias.data.mul_(multipliers).add_(is_diagonal * (0.5 * factor.log()))


def compute_quadratic_advantage(cholesky: Tensor, offset: Tensor) -> Tensor:
    """Return -½ |Lᵀ x|² as [batch, 1], for L = `cholesky` [batch, n, n] and x = `offset`."""
    return -0.5 * (cholesky * offset[:, :, None]).sum(1).square().sum(1, keepdim=True)


class ActionInputQNetwork(ContinuousQNetwork):
    """An unconstrained Q-function: the action is an input of the first hidden layer."""

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__(config, spec)
        first_size, *other_sizes = self.encoder.hidden_sizes or [128]
        self.state_layer = NoisyLinear(self.encoder.output_size, first_size)
        self.action_layer = nn.Linear(spec.action.size, first_size, bias=False)
        self.mlp = MLP(first_size, other_sizes or [first_size], config.network)
        self.output_layer = NoisyLinear(self.mlp.output_size, 1).initialize_to_zero()

    def compute_features(self, observation: Tensors) -> Tensor:
        """Return the state's contribution to the first hidden layer."""
        return self.state_layer(self.encoder(observation))

    def compute_q(self, features: Tensor, action: Tensor) -> Tensor:
        """Return `compute_score` in reward units."""
        return self.value_head(self.compute_score(features, action))

    def compute_score(self, features: Tensor, action: Tensor) -> Tensor:
        """Return the normalized Q-value, [..., 1]. `features` and `action` broadcast."""
        first_layer = self.mlp.activation(features + self.action_layer(action))
        return self.output_layer(self.mlp(first_layer))

    def select_top_actions(
        self, features: Tensor, candidates: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the best `count` of `candidates` [batch, candidates, action size], best first.

        Returns:
            The actions, [batch, count, action size], and their scores, [batch, count, 1].
        """
        scores, order = self.compute_score(features[:, None], candidates).topk(count, dim=1)
        return candidates.gather(1, order.expand(-1, -1, candidates.shape[2])), scores


def sample_latin_hypercube(count: int, size: int) -> Tensor:
    """Return [count, size] points that cover each axis of [-1, 1] evenly, including its ends."""
    axis = torch.linspace(-1, 1, count)
    return torch.stack([axis[torch.randperm(count)] for _ in range(size)], dim=1)


class CEMQNetwork(ActionInputQNetwork):
    """Maximizes Q by the cross-entropy method, as in QT-Opt (Kalashnikov et al., 2018).

    The sample points are saved with the weights, so the policy is deterministic.
    """

    points: Tensor

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__(config, spec)
        settings = cast(CEMSettings, config.algorithm)
        self.elite_count = min(settings.elites, settings.samples)
        points = [
            sample_latin_hypercube(settings.samples, spec.action.size)
            for _ in range(settings.rounds)
        ]
        self.register_buffer("points", torch.stack(points))

    def maximize_q(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best candidate of all iterations, and its Q-value."""
        first_points, *later_points = self.points
        candidates = first_points.expand(features.shape[0], -1, -1)
        elites, scores = self.select_top_actions(features, candidates, self.elite_count)
        for points in later_points:
            mean = elites.mean(1, keepdim=True)
            std = (elites - mean).square().mean(1, keepdim=True).sqrt()
            samples = (mean + 2 * std * points).clamp(-1, 1)
            candidates = torch.cat([elites[:, :1], samples], 1)
            elites, scores = self.select_top_actions(features, candidates, self.elite_count)
        return elites[:, 0], self.value_head(scores[:, 0])


class GradientAscentQNetwork(ActionInputQNetwork):
    """Maximizes Q by projected gradient ascent, from the best of a few fixed actions.

    A step that does not increase Q is rejected, and the step size is halved.
    """

    points: Tensor

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__(config, spec)
        settings = cast(GradientAscentSettings, config.algorithm)
        self.step_count = settings.ascent_steps
        self.initial_step_size = settings.ascent_rate
        self.register_buffer("points", sample_latin_hypercube(settings.starts, spec.action.size))

    def maximize_q(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action after `algorithm.ascent_steps` steps, and its Q-value."""
        candidates = self.points.expand(features.shape[0], -1, -1)
        action = self.select_top_actions(features, candidates, 1)[0][:, 0]
        score, direction = self._compute_ascent_direction(features, action)
        step_size = torch.full_like(score, self.initial_step_size)
        for _ in range(self.step_count):
            trial_action = (action + step_size * direction).clamp(-1, 1)
            trial_score, trial_direction = self._compute_ascent_direction(features, trial_action)
            is_better = trial_score > score
            action = trial_action.where(is_better, action)
            direction = trial_direction.where(is_better, direction)
            score = trial_score.maximum(score)
            step_size = step_size.where(is_better, step_size / 2)
        return action, self.value_head(score)

    def _compute_ascent_direction(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score, and the unit direction that increases it without leaving [-1, 1]."""
        with torch.inference_mode(False), torch.enable_grad():
            variable = action.clone().requires_grad_()
            score = self.compute_score(features.detach().clone(), variable)
            (gradient,) = torch.autograd.grad(score.sum(), variable)
        gradient = gradient * ((action.abs() < 1) | (gradient * action < 0))
        norm = gradient.square().sum(1, keepdim=True).sqrt().clamp(min=1e-20)
        return score.detach(), gradient / norm
