"""Stores a module's parameters and buffers in one tensor."""

import itertools

import torch
from torch import Tensor, nn

from qfleet_core.data.weights import Manifest, ManifestEntry, Weights
from qfleet_core.errors import UsageError


class FlatWeights:
    """Makes the parameters and floating-point buffers of `module` views of one vector.

    An optimizer step, a target network update and a broadcast are then one operation each.

    Attributes:
        vector: The trainable parameters, followed by the other tensors.
        manifest: The name and shape of each tensor in `vector`, in order.
    """

    def __init__(self, module: nn.Module) -> None:
        tensors = {name: p for name, p in module.named_parameters() if p.requires_grad}
        included = {id(parameter) for parameter in tensors.values()}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if id(tensor) not in included and tensor.is_floating_point():
                tensors[name] = tensor
                included.add(id(tensor))
        self.manifest: Manifest = tuple(
            ManifestEntry(name, tuple(tensor.shape)) for name, tensor in tensors.items()
        )
        self.vector = torch.cat([tensor.detach().flatten() for tensor in tensors.values()])
        views = self.vector.split([tensor.numel() for tensor in tensors.values()])
        for tensor, view in zip(tensors.values(), views, strict=True):
            tensor.data = view.view_as(tensor)
        self._positions = {id(tensor): index for index, tensor in enumerate(tensors.values())}
        self._offsets = [0, *itertools.accumulate(map(len, views))]

    def get_slice(self, parameters: list[nn.Parameter]) -> Tensor:
        """Return the part of `vector` that holds `parameters`, such as those of a submodule.

        Raises:
            ValueError: If `parameters` are not consecutive tensors of `vector`.
        """
        positions = [self._positions.get(id(parameter), -1) for parameter in parameters]
        first = min(positions, default=-1)
        if first < 0 or positions != list(range(first, first + len(positions))):
            raise ValueError("the parameters are not consecutive parameters of the network")
        return self.vector[self._offsets[first] : self._offsets[first + len(positions)]]

    def get_weights(self, version: int) -> Weights:
        """Return a copy on the host, labeled with `version`."""
        return Weights(version, self.vector.to("cpu", copy=True).numpy(), self.manifest)

    def load_weights(self, weights: Weights) -> None:
        """Overwrite the module's tensors with `weights`, after `check_weights`."""
        self.check_weights(weights)
        self.vector.copy_(torch.tensor(weights.values))

    def check_weights(self, weights: Weights) -> None:
        """Raise `UsageError` if `weights` have other tensor names, shapes or order."""
        if weights.manifest and weights.manifest != self.manifest:
            pairs = itertools.zip_longest(weights.manifest, self.manifest)
            stored, expected = next(pair for pair in pairs if pair[0] != pair[1])
            raise UsageError(
                f"the weights do not fit the network: they have {_format_entry(stored)} "
                f"where the network has {_format_entry(expected)}"
            )
        if len(weights.values) != len(self.vector):
            raise UsageError(
                f"the weights do not fit the network: they have {len(weights.values):,} values, "
                f"and the network has {len(self.vector):,}"
            )


def _format_entry(entry: ManifestEntry | None) -> str:
    return f"{entry.name} of shape {list(entry.shape)}" if entry else "no tensor"


def list_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `module` that require gradients, in `FlatWeights` order."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def compute_flat_gradient(loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
    """Return the gradient of the scalar `loss` with respect to `parameters`, as one vector."""
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
