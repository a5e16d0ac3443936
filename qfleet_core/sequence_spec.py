"""The inputs that replay stores for a recurrent network."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qfleet_core.specs import STATE_INPUT, EnvironmentSpec, TensorSpec

# What a sequence has besides its observations: the recurrent state before its first step; where
# that state is kept; which learned steps are valid; and the step from which each bootstraps.
SEQUENCE_FIELDS = (STATE_INPUT, "continues", "valid", "bootstrap_index")


@dataclass(frozen=True, kw_only=True)
class SequenceSpec(EnvironmentSpec):
    """A spec in which one frame is a whole sequence of the steps that `step_spec` describes.

    Attributes:
        step_spec: The environment's spaces.
        burn_in: The steps before those that are learned.
        length: The learned steps. One more observation follows them, to bootstrap from.
    """

    step_spec: EnvironmentSpec
    burn_in: int
    length: int

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        """The frame stacks of all steps by input name, and the `SEQUENCE_FIELDS`."""
        step_spec = self.step_spec
        step_count = self.burn_in + self.length + 1
        stacks = {
            name: TensorSpec((step_count, step_spec.stack_size, *shape), dtype)
            for name, (shape, dtype) in step_spec.inputs.items()
        }
        field_specs = (
            step_spec.inputs[STATE_INPUT],
            TensorSpec((step_count,), np.dtype(bool)),
            TensorSpec((self.length,), np.dtype(bool)),
            TensorSpec((self.length,), np.dtype(np.int64)),
        )
        return stacks | dict(zip(SEQUENCE_FIELDS, field_specs, strict=True))

    @cached_property
    def compressed_inputs(self) -> list[str]:
        """Those of a single step."""
        return self.step_spec.compressed_inputs
