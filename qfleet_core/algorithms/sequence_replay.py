"""Sequence replay for recurrent Q-networks, as in R2D2 (Kapturowski et al., 2019).

A sequence has the actor's recurrent state, `algorithm.burn_in` steps that only bring that state up
to date, and `algorithm.sequence_length` steps to learn from. Replay stores it as a single frame of
a `SequenceSpec`, so shards treat it as they treat a transition.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.compression import compress_frames
from qfleet_core.data.messages import Segment
from qfleet_core.data.trajectory import Trajectory
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.returns import NStepReturns
from qfleet_core.sequence_spec import SEQUENCE_FIELDS
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec
from qfleet_core.utils.trees import map_leaves

# A sequence's priority is this share of its largest TD error, and the rest of their mean.
MAX_ERROR_SHARE = 0.9


def compute_sequence_priorities(priorities: Tensor, valid: Tensor) -> Tensor:
    """Reduce the `priorities` [sequences, steps] of the `valid` steps to shape [sequences]."""
    priorities = priorities * valid
    mean = priorities.sum(1) / valid.sum(1).clamp(min=1)
    return MAX_ERROR_SHARE * priorities.amax(1) + (1 - MAX_ERROR_SHARE) * mean


def build_sequence_segment(
    trajectory: Trajectory,
    returns: NStepReturns,
    step_priorities: np.ndarray | None,
    spec: EnvironmentSpec,
) -> Segment:
    """Return one sequence for each environment.

    Args:
        trajectory: Its first steps are the burn-in, and the last `trajectory.length` are learned.
        returns: Those of the learned steps, [steps, envs]. None reaches past the trajectory.
        step_priorities: [steps, envs], or None to use the highest priority so far.
        spec: The environment's spaces.
    """
    length = trajectory.length
    observations = trajectory.get_observations(slice(None))
    states = observations.pop(STATE_INPUT)[:, :, -1]
    fields = {
        "continues": states.any(axis=2),
        "valid": trajectory.valid[-length:],
        "bootstrap_index": np.arange(length)[:, None] + returns.bootstrap_offset,
    }
    frames, action, reward, discount, step_priorities = map_leaves(
        lambda array: array.swapaxes(0, 1).copy(),
        (observations | fields, trajectory.action[-length:], *returns[:2], step_priorities),
    )
    frames[STATE_INPUT] = states[0].copy()
    zeros = np.zeros(len(action), np.uint8)
    segment = Segment(
        compressed_frames={
            name: compress_frames(frames.pop(name), 1) for name in spec.compressed_inputs
        },
        frames=frames,
        frame_indices=np.arange(len(action)),
        history_length=zeros,
        bootstrap_offset=zeros,
        action=action,
        reward=reward,
        discount=discount,
        priorities=None,
    )
    if step_priorities is None:
        return segment
    arguments = map(torch.from_numpy, (step_priorities, frames["valid"]))
    return replace(segment, priorities=compute_sequence_priorities(*arguments).numpy())


def unroll_transitions(
    batch: TransitionBatch[Tensor], encoder: ObservationEncoder, target_encoder: ObservationEncoder
) -> tuple[TransitionBatch[Tensor], Tensor]:
    """Run both networks' encoders over the sequences of `batch`.

    Returns:
        One transition for each learned step, whose observations hold the encoders' features. A
        step that is not valid has a weight of 0. The second result is `valid`, [sequences, steps].
    """
    observation = {name: frames[:, 0] for name, frames in batch.observation.items()}
    state, continues, valid, bootstrap_index = (observation.pop(key) for key in SEQUENCE_FIELDS)
    length = valid.shape[1]
    burn_in = continues.shape[1] - length - 1

    def unroll_range(
        encoder: ObservationEncoder, times: slice, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = {name: stacks[:, times] for name, stacks in observation.items()}
        return encoder.unroll_sequences(inputs, continues[:, times], state)

    def unroll_encoder(encoder: ObservationEncoder) -> Tensor:
        with torch.no_grad():
            warm_state = unroll_range(encoder, slice(burn_in), state)[1] if burn_in else state
        return unroll_range(encoder, slice(burn_in, None), warm_state)[0]

    steps: Tensors = {encoder.features_key: unroll_encoder(encoder)}
    if "mask" in observation:
        steps["mask"] = observation["mask"][:, burn_in:]
    with torch.no_grad():
        next_steps = dict(steps)
        if target_encoder is not encoder:
            next_steps[target_encoder.features_key] = unroll_encoder(target_encoder)
        first_indices = torch.arange(len(valid), device=valid.device)[:, None] * (length + 1)
        indices = (first_indices + bootstrap_index).flatten()
        next_steps = map_leaves(lambda x: x.flatten(0, 1).index_select(0, indices), next_steps)
    transitions = TransitionBatch(
        observation={name: tensor[:, :length].flatten(0, 1) for name, tensor in steps.items()},
        action=batch.action.flatten(0, 1),
        reward=batch.reward.flatten(),
        discount=batch.discount.flatten(),
        next_observation=next_steps,
        weight=(batch.weight[:, None] * valid).flatten(),
    )
    return transitions, valid
