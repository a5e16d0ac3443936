"""Checks and measures an environment with random actions, before a run starts."""

import threading
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import psutil

from qfleet_actors.envs import diagnostics
from qfleet_actors.envs.base import BatchedEnv
from qfleet_actors.envs.batching import create_batched_env
from qfleet_actors.envs.diagnostics import ENV_SEED, OTHER_ENV_SEED, RandomStepper, TraceRecorder
from qfleet_actors.envs.factory import has_thread_pool
from qfleet_actors.envs.image_detection import PixelRangeTracker
from qfleet_actors.envs.recovery import FailFastPolicy, RecoveryPolicy
from qfleet_actors.envs.serial import SerialEnv
from qfleet_actors.envs.step_timer import StepTimer
from qfleet_actors.envs.vector_adapter import VectorEnvAdapter
from qfleet_core.data.compression import (
    choose_frames_per_block,
    compress_frames,
    count_compressed_bytes,
)
from qfleet_core.errors import UsageError, format_user_error
from qfleet_core.run_plan import StepTime
from qfleet_core.settings import EnvSettings
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.global_rng import (
    get_global_rng_state,
    list_used_generators,
    set_global_rng_state,
)
from qfleet_core.utils.working_directory import preserve_working_directory

DEFAULT_STEP_COUNT = 100
DEFAULT_SECONDS = 1.0
# The steps that are needed to estimate how well large images compress.
MIN_COMPRESSION_STEPS = 300
# The limits on each replayed sequence of steps.
MAX_TRACE_STEPS = 30
MAX_TRACE_SECONDS = 0.1
# The limit on detecting an autoreset mode, as a multiple of that.
AUTORESET_DETECTION_TRACES = 100


@dataclass
class EnvironmentProfile:
    """The result of `profile_environment`.

    Attributes:
        spec: The environment's spaces.
        env_count: The number of environments that were created when one was requested.
        validation_warnings: By leaf name, observations that were outside their space.
        has_fixed_env_count: Whether a user's `VectorEnv` ignores the requested count.
        compression_ratio: Compressed bytes per raw byte of the large images.
        step_count: The number of steps taken.
        step_seconds: The total time of those steps.
        startup_seconds: The time to create the environment, reset it and take one step.
        episode_returns: The returns of the episodes that finished.
        has_reward: Whether any reward was not 0.
        is_same_step: Whether it is a `VectorEnv` with same-step autoreset.
        autoreset: `env.autoreset`, or the mode that was detected in its place.
        global_generators: Which global generators it draws from, as in `GENERATOR_NAMES`.
        seed_fault: None if a seed determines an episode. `ignored` if instances repeat each other's
            episodes whatever their seeds; `insufficient` if a seed gives different episodes.
        sharing_fault: Why two instances cannot be in one process, or None if they can.
        is_repeatable: Whether any instance gives the same episode for a seed, beside another too.
        instance_bytes: The memory that a second instance took.
        process_bytes: The memory that the first instance took, with the modules that it imported.
        is_vector: Whether it is a `VectorEnv`.
        has_thread_pool: Whether qfleet can set the number of its threads.
        step_time: That of one environment, without the checks.
    """

    spec: EnvironmentSpec
    env_count: int
    validation_warnings: dict[str, str] = field(default_factory=dict)
    has_fixed_env_count: bool = False
    compression_ratio: float = 1.0
    step_count: int = 0
    step_seconds: float = 0.0
    startup_seconds: float = 0.0
    episode_returns: list[float] = field(default_factory=list)
    has_reward: bool = False
    is_same_step: bool = False
    autoreset: Literal["next-step", "same-step"] | None = None
    global_generators: set[str] = field(default_factory=set)
    seed_fault: Literal["ignored", "insufficient"] | None = None
    sharing_fault: str | None = None
    is_repeatable: bool = True
    instance_bytes: int = 0
    process_bytes: int = 0
    is_vector: bool = False
    has_thread_pool: bool = False
    step_time: StepTime = field(default_factory=StepTime)


def profile_environment(
    settings: EnvSettings,
    step_count: int = DEFAULT_STEP_COUNT,
    max_seconds: float = DEFAULT_SECONDS,
    *,
    is_for_training: bool = False,
    compares_instances: bool = False,
    is_strict: bool = False,
) -> EnvironmentProfile:
    """Run the environment with random actions, through training's own code, checking every step.

    The working directory, and any global random state that the environment uses, are restored.

    Args:
        settings: The `env.*` settings.
        step_count: The steps to take. With large images, at least `MIN_COMPRESSION_STEPS`.
        max_seconds: Stop early once the steps have taken this long.
        is_for_training: Whether to include the wrappers that apply only to training.
        compares_instances: Whether to create a second instance, to find ignored seeds and state
            that instances share or that wrappers accumulate.
        is_strict: Whether any exception of the environment is an error. Otherwise only one up to
            its first step is, and after a later one it is rebuilt, as in training.

    Raises:
        UsageError: If the environment fails or is unsupported.
    """
    with ExitStack() as stack:
        stack.enter_context(preserve_working_directory())
        arguments = (step_count, max_seconds, compares_instances)
        create_profiler = partial(_Profiler, settings, is_for_training, is_strict)
        try:
            rng_state = get_global_rng_state()
            if threading.active_count() > 1:
                # Another thread may be using the global generators, so they are left alone unless
                # the environment turns out not to be repeatable without them.
                profile = create_profiler(None).run_checks(*arguments)
                if profile.is_repeatable or not list_used_generators(rng_state):
                    return profile
            stack.callback(set_global_rng_state, rng_state)
            return create_profiler(rng_state).run_checks(*arguments)
        except UsageError:
            raise
        except SystemExit as error:
            raise UsageError(
                f"env.id={settings.name} called sys.exit, as argparse does when it parses a "
                f"sys.argv that is not its own. Pass it options in env.kwargs. "
                f"{format_user_error(error)}"
            ) from None
        except Exception as error:
            message = f"env.id={settings.name} does not work. {format_user_error(error)}"
            # The cause's traceback is left out if it would show a credential.
            is_redacted = str(UsageError(message)) != message
            raise UsageError(message) from (None if is_redacted else error)


class _Profiler:
    """The steps of `profile_environment`.

    `rng_state` is the global random state before it, or None to leave that state alone.
    """

    def __init__(
        self,
        settings: EnvSettings,
        is_for_training: bool,
        is_strict: bool,
        rng_state: list[Any] | None,
    ) -> None:
        self._settings = settings
        self._is_for_training = is_for_training
        self._rng_state = rng_state
        self._warnings: dict[str, str] = {}
        self._recovery_policy = (FailFastPolicy if is_strict else RecoveryPolicy)(
            report_failure=lambda cause: None
        )

    def run_checks(
        self, step_count: int, max_seconds: float, compares_instances: bool
    ) -> EnvironmentProfile:
        """Return the profile."""
        start_time = time.monotonic()
        previous_bytes = _get_private_bytes()
        with closing(self._create_envs(0)) as envs:
            creation_seconds = time.monotonic() - start_time
            process_bytes = max(_get_private_bytes() - previous_bytes, 0)
            # An environment's module may have imported torch, whose state now counts too.
            rng_state = self._rng_state and get_global_rng_state()
            global_generators = list_used_generators(self._rng_state)
            recorder = TraceRecorder(envs, rng_state)
            trace_length, first_step_seconds, first_trace = self._record_first_trace(
                recorder, min(step_count, MAX_TRACE_STEPS)
            )
            global_generators |= list_used_generators(rng_state)
            autoreset = self._settings.autoreset
            if isinstance(envs, VectorEnvAdapter) and not envs.has_known_autoreset_mode:
                max_steps = trace_length * AUTORESET_DETECTION_TRACES
                autoreset = diagnostics.detect_autoreset_mode(recorder, max_steps)
                envs.is_same_step = autoreset == "same-step"
                self._settings = self._settings.model_copy(update={"autoreset": autoreset})
            set_global_rng_state(rng_state)
            profile = _run_random_steps(envs, self._settings, step_count, max_seconds)
            profile.global_generators = global_generators | list_used_generators(rng_state)
            profile.startup_seconds = creation_seconds + first_step_seconds
            profile.validation_warnings = self._warnings
            profile.autoreset = autoreset
            profile.process_bytes = process_bytes
            profile.has_thread_pool = has_thread_pool(self._settings)
            profile.is_vector = isinstance(envs, VectorEnvAdapter)
            if compares_instances:
                self._compare_instances(profile, recorder, first_trace, trace_length)
        profile.has_fixed_env_count = self._has_fixed_env_count(envs)
        return profile

    def _create_envs(self, first_env_index: int, env_count: int = 1) -> BatchedEnv:
        return create_batched_env(
            self._settings,
            env_count,
            first_env_index,
            validation_warnings=self._warnings,
            is_for_training=self._is_for_training,
        )

    def _record_first_trace(
        self, recorder: TraceRecorder, max_steps: int
    ) -> tuple[int, float, diagnostics.Trace]:
        """Return the length of a trace that fits its limits, the time to its first step, and it."""
        start_time = time.monotonic()
        step_times: list[float] = []

        def is_within_limits() -> bool:
            step_times.append(time.monotonic())
            if len(step_times) == 2:
                recorder.envs.recovery_policy = self._recovery_policy
            is_short = len(step_times) <= max_steps
            return is_short and step_times[-1] - step_times[0] < MAX_TRACE_SECONDS

        trace = recorder.record_trace(ENV_SEED, is_within_limits)
        return len(step_times) - 1, step_times[1] - start_time, trace

    def _compare_instances(
        self,
        profile: EnvironmentProfile,
        recorder: TraceRecorder,
        first_trace: diagnostics.Trace,
        trace_length: int,
    ) -> None:
        second_trace = recorder.record_trace(ENV_SEED, diagnostics.limit_steps(trace_length))
        # A rebuilt instance has another seed, so after a failure the traces cannot be compared.
        had_failure = bool(self._recovery_policy.last_cause)
        previous_bytes = _get_private_bytes()
        try:
            other_envs = self._create_envs(recorder.envs.env_count)
        except Exception as error:
            profile.sharing_fault = f"a second one fails with {format_user_error(error)}"
            return
        other_envs.recovery_policy = self._recovery_policy
        with closing(other_envs):
            profile.instance_bytes = max(_get_private_bytes() - previous_bytes, 0)
            other_recorder = TraceRecorder(other_envs, recorder.global_rng_state)
            if second_trace == first_trace:
                arguments = (recorder, other_envs, first_trace, trace_length)
                is_affected = diagnostics.is_affected_by_other_instance(*arguments)
                if is_affected and not had_failure:
                    profile.sharing_fault = "stepping one changes the episodes of another"
                limit = diagnostics.limit_steps(trace_length)
                is_same = other_recorder.record_trace(ENV_SEED, limit) == first_trace
                profile.is_repeatable = is_same and not profile.sharing_fault
                return
            profile.is_repeatable = False
            if had_failure:
                return
            is_wrapper_fault = bool(recorder.custom_wrapper_names) and (
                first_trace.unwrapped == second_trace.unwrapped
            )
            seed = ENV_SEED if is_wrapper_fault else OTHER_ENV_SEED
            other_trace = other_recorder.record_trace(seed, diagnostics.limit_steps(trace_length))
            if is_wrapper_fault and other_trace == first_trace:
                raise diagnostics.create_wrapper_state_error(recorder, first_trace, second_trace)
            profile.seed_fault = "ignored" if other_trace == first_trace else "insufficient"

    def _has_fixed_env_count(self, envs: BatchedEnv) -> bool:
        """Return whether the factory ignores the requested count. `envs` was requested with 1."""
        if envs.env_count > 1:
            return True
        is_user_defined = callable(self._settings.id) or ":" in self._settings.id
        if has_thread_pool(self._settings) or not (
            is_user_defined and isinstance(envs, VectorEnvAdapter)
        ):
            return False
        with closing(self._create_envs(0, env_count=2)) as two_envs:
            return two_envs.env_count == 1


def _get_private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _run_random_steps(
    envs: BatchedEnv, settings: EnvSettings, step_count: int, max_seconds: float
) -> EnvironmentProfile:
    stepper = RandomStepper(envs, ENV_SEED)
    spec = envs.spec
    profile = EnvironmentProfile(spec, envs.env_count, is_same_step=envs.is_same_step)
    estimator = _CompressionEstimator(spec)
    pixel_ranges = PixelRangeTracker(spec)
    pixel_ranges.add_observation(stepper.leaves)
    if spec.compressed_inputs:
        step_count = max(step_count, MIN_COMPRESSION_STEPS)
    episode_return = 0.0
    timer = StepTimer()
    if isinstance(envs, SerialEnv):
        envs.envs[0].set_wrapper_attr("timer", timer)
    while profile.step_count < step_count and profile.step_seconds < max_seconds:
        actions = stepper.sample_actions()
        start_time = time.perf_counter()
        with nullcontext() if isinstance(envs, SerialEnv) else timer:
            result = stepper.step(actions)
        profile.step_seconds += time.perf_counter() - start_time
        profile.step_count += 1
        estimator.add_observation(result.leaves)
        pixel_ranges.add_observation(result.leaves)
        episode_return += float(result.reward[0])
        profile.has_reward |= bool(result.reward.any())
        if result.terminated[0] or result.truncated[0]:
            profile.episode_returns.append(episode_return)
            episode_return = 0.0
    profile.step_time = timer.compute_step_time(envs.env_count)
    if estimator.raw_bytes:
        profile.compression_ratio = estimator.compressed_bytes / estimator.raw_bytes
    if not settings.has_image_options:
        profile.spec = replace(spec, observations=pixel_ranges.refine_leaves())
    return profile


class _CompressionEstimator:
    """Compresses the first environment's large images in blocks, as an actor would."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self.raw_bytes = 0
        self.compressed_bytes = 0
        self._spec = spec
        self._pending: dict[str, list[np.ndarray]] = {name: [] for name in spec.compressed_inputs}

    def add_observation(self, leaves: list[np.ndarray]) -> None:
        """Add one step's frames, and compress each block that they complete."""
        spec = self._spec
        for name, frames in self._pending.items():
            frames.append(leaves[spec.observations.index(spec.images[name])][0].copy())
            if len(frames) == choose_frames_per_block(spec.inputs[name], spec.stack_size):
                block = np.array(frames)
                self.raw_bytes += block.nbytes
                self.compressed_bytes += count_compressed_bytes(compress_frames(block, len(block)))
                frames.clear()
