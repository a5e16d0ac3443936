"""`qfleet export`, which writes a policy's `InferenceModel` as one ONNX file."""

import logging
import math
import os
import warnings
from pathlib import Path

import numpy as np
import torch

from qfleet.inference.model import InferenceModel
from qfleet.inference.policy import TrainedPolicy, load_policy
from qfleet.storage.file_io import write_atomically
from qfleet_core.acceleration.torch_internals import trace_function
from qfleet_core.action_spec import ActionSpec
from qfleet_core.errors import RunError, UsageError
from qfleet_core.networks.normalizer import ObservationNormalizer
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec, ObservationSpec

NOISE_SEED = 0
TEST_BATCH_SIZE = 256
# Rounding can reverse a near tie, in an argmax or in a search for the best action.
MAX_MISMATCH_FRACTION = 0.02
# As a fraction of a continuous action's range.
ACTION_TOLERANCE = 1e-3
# As a fraction of the largest absolute value.
VALUE_TOLERANCE = 1e-2
STATE_TOLERANCE = 1e-3


def export_onnx(run: str | os.PathLike, path: Path, is_sampled: bool = False) -> list[str]:
    """Write a run's best policy to `path`, if ONNX Runtime agrees with it on generated inputs.

    If `is_sampled`, the model samples its actions, and takes standard normal `noise` to do so.

    Returns:
        The names of the model's inputs. `InferenceModel` gives their shapes.

    Raises:
        UsageError: If the `export` extra is missing, `run` has no weights, or `path` is unwritable.
        RunError: If ONNX Runtime disagrees with the policy. No file is written.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ModuleNotFoundError:
        raise UsageError("export needs qfleet's `export` extra: install it") from None
    policy = load_policy(run)
    input_names = _list_input_names(policy.spec)
    inputs = _generate_test_inputs(policy.model, np.random.default_rng(0))
    try:
        expected = _compute_expected_outputs(policy, inputs, is_sampled)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if is_sampled:
        policy.model.takes_noise = True
        input_names.append("noise")
        shape = (TEST_BATCH_SIZE, policy.spec.action.size)
        inputs.append(np.random.default_rng(NOISE_SEED).standard_normal(shape, np.float32))
    serialized_model = _convert_to_onnx(policy.model, inputs, input_names)
    session = onnxruntime.InferenceSession(serialized_model, providers=["CPUExecutionProvider"])
    outputs = session.run(None, dict(zip(input_names, inputs, strict=True)))
    _check_outputs(policy.spec.action, outputs, expected)
    try:
        with write_atomically(path) as file:
            file.write(serialized_model)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return input_names


def _list_input_names(spec: EnvironmentSpec) -> list[str]:
    names = [".".join(map(str, ("observation", *leaf.path))) for leaf in spec.observations]
    return names + ["action_mask"] * spec.has_separate_mask + [STATE_INPUT] * bool(spec.state_size)


def _list_output_names(spec: EnvironmentSpec) -> list[str]:
    names = [".".join(map(str, ("action", *part.path))) for part in spec.action.parts]
    return [*(names or ["action"]), "value"] + ["next_state"] * bool(spec.state_size)


def _convert_to_onnx(
    model: InferenceModel, inputs: list[np.ndarray], input_names: list[str]
) -> bytes:
    """Return the serialized ONNX model, with a dynamic batch axis."""
    # The tracer treats axes of equal size as the same axis, so the batch size must be unique.
    used_sizes = {size for array in inputs for size in array.shape}
    batch_size = max(set(range(2, TEST_BATCH_SIZE)) - used_sizes)
    example_inputs = [torch.from_numpy(array[:batch_size]) for array in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        # Tracing first turns a gradient that the network computes into plain operators.
        program = torch.onnx.export(
            trace_function(model, example_inputs, symbolic_shapes=True),
            tuple(example_inputs),
            input_names=input_names,
            output_names=_list_output_names(model.spec),
            dynamic_shapes=tuple({0: torch.export.Dim.DYNAMIC} for _ in example_inputs),
            verbose=False,
        )
    assert program
    return program.model_proto.SerializeToString()


def _generate_test_inputs(model: InferenceModel, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `TEST_BATCH_SIZE` random inputs of `model`. It needs no environment."""
    spec = model.spec
    batch_shape = (TEST_BATCH_SIZE, spec.stack_size) if spec.stack_size > 1 else (TEST_BATCH_SIZE,)
    vector_leaves = iter(_generate_vector_leaves(model, batch_shape, rng))
    inputs = []
    for leaf in spec.observations:
        if leaf.kind == "vector":
            values = next(vector_leaves)
        else:
            values = _generate_uniform_leaf(leaf, batch_shape, rng)
        inputs.append(values.reshape(*batch_shape, *leaf.shape).astype(leaf.dtype))
        if leaf.has_entities:
            max_count = leaf.shape[0]
            is_present = np.arange(max_count) < rng.integers(max_count + 1, size=(*batch_shape, 1))
            inputs[-1][..., -1] = 1
            inputs[-1] *= is_present[..., None]
    if (index := spec.mask_leaf_index) is not None:
        flags = inputs[index].reshape(TEST_BATCH_SIZE, spec.stack_size, -1)  # It is a view.
        flags[:, :, model.mask_flag_indices.numpy()] = _generate_masks(spec.action, rng)[:, None]
    elif spec.has_action_mask:
        inputs.append(_generate_masks(spec.action, rng))
    if spec.state_size:
        inputs.append(rng.uniform(-1, 1, (TEST_BATCH_SIZE, spec.state_size)).astype(np.float32))
    return inputs


def _generate_vector_leaves(
    model: InferenceModel, batch_shape: tuple[int, ...], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each `vector` leaf, flattened, with the mean and variance that it had in training."""
    sizes = [math.prod(leaf.shape) for leaf in model.spec.select_observations("vector")]
    vectors = rng.normal(size=(*batch_shape, sum(sizes)))
    for module in model.network.modules():
        if isinstance(module, ObservationNormalizer) and len(module.mean) == sum(sizes):
            vectors = vectors / module.inverse_std.numpy() + module.mean.numpy()
            if module.mean_residual is not None:
                vectors += module.mean_residual.numpy()
            break
    return np.split(vectors, np.cumsum(sizes[:-1], dtype=int), axis=-1)


def _generate_uniform_leaf(
    leaf: ObservationSpec, batch_shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return uniformly random pixels or categories."""
    if leaf.kind == "image":
        decimals = 3 if leaf.dtype.startswith("float") else 0
        return rng.uniform(0, leaf.max_pixel_value, (*batch_shape, *leaf.shape)).round(decimals)
    counts = leaf.category_counts
    return rng.integers(counts, size=(*batch_shape, len(counts))) + leaf.category_starts


def _generate_masks(action_spec: ActionSpec, rng: np.random.Generator) -> np.ndarray:
    """Return random flat masks that allow at least the last choice of each head."""
    masks = rng.random((TEST_BATCH_SIZE, sum(action_spec.choice_counts))) < 0.5
    masks[:, np.cumsum(action_spec.choice_counts) - 1] = True
    return masks


def _check_outputs(
    action_spec: ActionSpec, outputs: list[np.ndarray], expected: list[np.ndarray]
) -> None:
    """Raise `RunError` unless the model's `outputs` match `_compute_expected_outputs`."""
    expected_actions, expected_values, *expected_states = expected
    part_count = len(action_spec.parts) or 1
    actions = np.hstack([part.reshape(TEST_BATCH_SIZE, -1) for part in outputs[:part_count]])
    values, *states = outputs[part_count:]
    max_action_errors = ACTION_TOLERANCE * np.subtract(action_spec.high, action_spec.low)
    max_action_errors[: len(action_spec.choice_counts)] = 0
    action_errors = np.abs(actions.astype(float) - expected_actions.reshape(TEST_BATCH_SIZE, -1))
    is_match = (action_errors <= max_action_errors).all(axis=1)
    is_match &= np.abs(values - expected_values) <= VALUE_TOLERANCE * np.abs(expected_values).max()
    for state, expected_state in zip(states, expected_states, strict=True):
        is_match &= (np.abs(state - expected_state) <= STATE_TOLERANCE).all(axis=1)
    mismatch_fraction = 1 - is_match.mean()
    if mismatch_fraction > MAX_MISMATCH_FRACTION:
        raise RunError(
            f"ONNX Runtime disagrees with the policy on {mismatch_fraction:.0%} of test inputs"
        )


def _compute_expected_outputs(
    policy: TrainedPolicy, inputs: list[np.ndarray], is_sampled: bool
) -> list[np.ndarray]:
    """Return the policy's flat actions, values and any state. It gets one frame at a time."""
    spec = policy.spec
    leaves = inputs[: len(spec.observations)]
    mask = inputs[len(leaves)] if spec.has_separate_mask else None
    if spec.stack_size > 1:
        for time in range(spec.stack_size - 1):
            policy.act(spec.unflatten_observation([leaf[:, time] for leaf in leaves]), mask)
        leaves = [leaf[:, -1] for leaf in leaves]
    if spec.state_size:
        policy.state = torch.from_numpy(inputs[-1])
    observation = spec.unflatten_observation(leaves)
    values = policy.value(observation, mask)
    policy.rng = np.random.default_rng(NOISE_SEED)
    actions = spec.action.flatten_action(policy.act(observation, mask, not is_sampled))
    return [actions, values] if policy.state is None else [actions, values, policy.state.numpy()]
