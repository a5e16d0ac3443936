"""The settings that every run has. Their docstrings become the settings reference.

For many settings, `None` means that the planner chooses the value.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    SerializeAsAny,
    field_serializer,
    model_validator,
)

from qfleet_core.action_spec import ActionKind
from qfleet_core.errors import UsageError
from qfleet_core.setting_rules import (
    REQUIRES_ENCODER,
    REQUIRES_EXPLORATION,
    REQUIRES_NETWORK,
    REQUIRES_NO_REPLAY,
    REQUIRES_NO_ROLLOUT,
    REQUIRES_NO_SEQUENCES,
    REQUIRES_NOISY,
    REQUIRES_PER_ACTOR_LEVELS,
    REQUIRES_PRIORITIZED,
    REQUIRES_RECURRENCE_SUPPORT,
    REQUIRES_RECURRENT_NETWORK,
    REQUIRES_REPLAY,
    REQUIRES_SCHEDULE,
    REQUIRES_STOCHASTIC_POLICY,
    Mutability,
    Requires,
)
from qfleet_core.specs import EnvironmentSpec

MAX_ONE_HOT_INPUTS = 100_000
MAX_WORKERS = 512
DEFAULT_MAX_ENTITIES = 32


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Number = Annotated[float, BeforeValidator(_reject_boolean), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0, le=10**15)]
PositiveInt = Annotated[NonNegativeInt, Field(ge=1)]
ImageSize = Annotated[PositiveInt, Field(ge=5, le=4096)]
LayerSize = Annotated[PositiveInt, Field(le=16384)]
DeviceName = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
WrapperWithArguments = Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=1)]
Wrapper = str | WrapperWithArguments | Callable[..., Any]


@dataclass(frozen=True)
class BufferType:
    """A kind of experience buffer, and what the runners need to know about it.

    Attributes:
        implementation: The import path of an `ExperienceBuffer` class.
        is_replay: Whether experience is reused. Replay is sharded and checkpointed, each learner
            draws its own samples, and actors may use old weights.
        is_synchronous: Whether actors wait for new weights after each segment.
    """

    implementation: str
    is_replay: bool = False
    is_synchronous: bool = False


REPLAY = BufferType("qfleet_replay.prioritized.shard:ReplayShard", is_replay=True)
SYNCHRONOUS_QUEUE = BufferType("qfleet_replay.queues:SynchronousQueue", is_synchronous=True)
ASYNCHRONOUS_QUEUE = BufferType("qfleet_replay.queues:AsynchronousQueue")


class Section(BaseModel):
    """A group of settings. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        defer_build=True,
        serialize_by_alias=True,
        ser_json_inf_nan="constants",
    )


class EnvSettings(Section):
    """The `env.*` settings."""

    id: str | Callable[..., Any]
    """A Gymnasium id, `module:Id-v0`, `module:callable` or, from Python, a callable."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for the constructor. `${env:NAME}` reads an environment variable."""
    wrappers: list[Wrapper] = []
    """Import paths of wrappers, innermost first. With arguments: `{module:Name: {key: value}}`."""
    train_wrappers: list[Wrapper] = []
    """Wrappers for training only, such as reward shaping, outside `wrappers`. Scores omit them."""
    autoreset: Annotated[Literal["next-step", "same-step"] | None, Mutability.ON_RESUME] = None
    """The autoreset mode of a `VectorEnv` that declares none. Default: detect it."""
    first_slot: Annotated[NonNegativeInt, Mutability.ON_RESUME] = 0
    """The `slot` of the first instance. Concurrent runs need disjoint ranges."""
    max_episode_steps: PositiveInt | None = None
    """Truncate episodes after this many steps. Default: the environment's own time limit."""
    stack: Annotated[PositiveInt, Field(le=64)] = 1
    """Frame stacking: the number of consecutive observations that the network sees."""
    max_entities: Annotated[PositiveInt, Field(le=4096)] = DEFAULT_MAX_ENTITIES
    """The most entities in a `Sequence` observation. Time and memory grow in proportion."""
    crop: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    """Crop each image to `[top, left, height, width]`."""
    grey: bool = False
    """Convert RGB images to grayscale."""
    resize: tuple[ImageSize, ImageSize] | None = None
    """Resize each image to `[height, width]`, after cropping."""
    clip_rewards: bool = False
    """Train on rewards clipped to [-1, 1]. Reported returns are never clipped."""
    life_ends: bool = False
    """Terminal on life loss: train as if the episode ended whenever `info["lives"]` decreases."""

    @property
    def has_image_options(self) -> bool:
        """Whether `crop`, `grey` or `resize` is set."""
        return bool(self.crop or self.grey or self.resize)

    @property
    def name(self) -> str:
        """`id`, or the name of the callable that it is."""
        return str(getattr(self.id, "__name__", self.id))


class StopSettings(Section):
    """The `stop.*` settings."""

    return_: Number | None = Field(
        default=None,
        validation_alias=AliasChoices("return", "return_"),
        serialization_alias="return",
    )
    """Stop when the weights reach this mean return in an evaluation and on 100 more episodes."""
    seconds: Positive | None = None
    """Stop after this many seconds of training."""


class ActorSettings(Section):
    """The `actors.*` settings."""

    count: Annotated[Annotated[PositiveInt, Field(le=4096)] | None, Mutability.LIVE] = None
    """Actor processes. Default: the cores that the learners leave, if the run is long enough."""
    cpus: Positive = 1
    """CPUs that each actor reserves on a cluster. Default: 1, or one for each busy worker."""
    envs: Annotated[PositiveInt, Field(le=65536)] = 16
    """Environments in each actor. Default: 16; more with a GPU, or if steps mostly wait."""
    workers: Annotated[NonNegativeInt, Field(le=MAX_WORKERS)] | None = None
    """Processes, or ALE's and EnvPool's threads, that step each actor's environments. 0: none."""
    device: DeviceName = "auto"
    """Where actors run the network. `auto`: with large images, on one node, `learner.device`."""
    segment: Annotated[
        Annotated[PositiveInt, Field(le=65536)] | None, REQUIRES_NO_ROLLOUT, REQUIRES_NO_SEQUENCES
    ] = None
    """Steps of each environment in an actor's message. Default: 32; fewer if slow."""
    timeout: Positive | None = None
    """Seconds until a hung environment is replaced. Default: 20 × its startup, at least 30."""


class ReplaySettings(Section):
    """The `replay.*` settings."""

    shards: Annotated[PositiveInt, Field(le=256)] | None = None
    """Replay processes. Default: one for every 16 actors."""
    capacity: PositiveInt | None = None
    """Transitions in all shards. Default: a quarter of `steps`, from 20,000 to 1,000,000."""
    ratio: Annotated[Positive | None, Mutability.LIVE] = 8
    """Replay ratio: samples per insert. For `apex` on images under 1 KB, 2. `null`: no limit."""
    warmup: PositiveInt | None = None
    """Transitions to collect before learning starts. Default: 2% of `steps`, at most 2,000."""
    prioritized: bool = True
    """Prioritized experience replay, by TD error. `false` samples uniformly."""
    alpha: Annotated[UnitInterval, REQUIRES_PRIORITIZED] = 0.6
    """Priority exponent α: a transition is sampled in proportion to its TD error to the power α."""
    beta: Annotated[UnitInterval, REQUIRES_PRIORITIZED] = 0.4
    """Initial importance-sampling exponent β. It is annealed to 1 over the run."""
    memory_gb: Positive | None = None
    """Memory limit for all shards together. Default: 70% of the available memory."""


class LearnerSettings(Section):
    """The `learner.*` settings."""

    count: Annotated[PositiveInt, Field(le=256)] = 1
    """Data-parallel learners, which split each batch. With GPUs, each takes one."""
    device: DeviceName = "auto"
    """`cpu`, `cuda`, `cuda:N` or `auto`, which takes a GPU unless the network is small."""
    frame_cache: Annotated[bool | None, REQUIRES_REPLAY] = None
    """Keep replay's large images on the learner's device. Default: on a GPU, if they fit."""
    threads: Annotated[PositiveInt, Field(le=1024)] | None = None
    """Torch threads. Default: 1; for large images or wide layers, the idle cores, up to 8."""
    mixed_precision: bool = True
    """Use bfloat16, if the hardware has it, for images, and for wide layers in replay updates."""
    compile_after: NonNegativeInt | None = 20_000
    """Compile the update step after this many updates, if as many remain. `null`: never."""


class NetworkSettings(Section):
    """The `network.*` settings."""

    hidden: Annotated[list[LayerSize], Field(max_length=64)] | None = None
    """Hidden layer sizes. Default: `[128, 128]`; `[128]` or `[512]` after convolutions."""
    encoder: str | None = None
    """The import path of a custom `torch.nn.Module` that replaces the convolutions."""
    encoder_kwargs: Annotated[dict[str, JsonValue], REQUIRES_ENCODER] = {}
    """Keyword arguments for the constructor of `encoder`."""
    convolutions: Literal["plain", "residual"] = "plain"
    """For images: DQN's convolutions, or IMPALA's residual network at twice its width."""
    pad: bool = True
    """Pad images whose size the convolutions' strides do not divide, so that no pixel is lost."""
    layer_norm: bool = True
    """Apply layer normalization to each hidden layer."""
    activation: Literal["relu", "tanh"] = "relu"
    """The activation function of the hidden layers."""
    normalize: bool = True
    """Standardize vectors with running statistics, and subtract a large image's background."""
    recurrent: Annotated[Literal["none", "gru", "lstm"], REQUIRES_RECURRENCE_SUPPORT] = "none"
    """A recurrent layer between the encoder and the hidden layers, for partial observations."""
    recurrent_size: Annotated[LayerSize, REQUIRES_RECURRENT_NETWORK] = 64
    """The number of units in the recurrent layer."""

    @property
    def state_size(self) -> int:
        """The size of the recurrent layer's state, or 0 without that layer."""
        return self.recurrent_size * {"none": 0, "gru": 1, "lstm": 2}[self.recurrent]


class ExplorationSettings(Section):
    """The `exploration.*` settings."""

    kind: Annotated[Literal["per-actor", "epsilon", "boltzmann", "noisy"], Mutability.FIXED] = (
        "per-actor"
    )
    """Ape-X's fixed ε per environment, a decaying ε-greedy, a softmax, or noisy networks."""
    base: Annotated[UnitInterval, REQUIRES_PER_ACTOR_LEVELS] = 0.4
    """The highest ε or, for continuous actions, noise standard deviation (half range = 1)."""
    spread: Annotated[NonNegative, REQUIRES_PER_ACTOR_LEVELS] = 7
    """Ape-X's α: the lowest ε or standard deviation is `base ** (1 + spread)`."""
    start: Annotated[Positive, REQUIRES_SCHEDULE] = 1
    """The initial ε, or the initial temperature in standard deviations of the value targets."""
    end: Annotated[NonNegative, REQUIRES_SCHEDULE] = 0.02
    """The final ε or temperature."""
    fraction: Annotated[UnitInterval, Field(gt=0), REQUIRES_SCHEDULE] = 0.2
    """The fraction of `steps` over which `start` decays to `end`."""
    decay: Annotated[Literal["linear", "exponential"], REQUIRES_SCHEDULE] = "linear"
    """The shape of the decay schedule."""
    sigma: Annotated[Positive, REQUIRES_NOISY] = 0.1
    """The initial noise scale σ₀ of noisy networks."""
    ladder: Annotated[bool, REQUIRES_NOISY] = False
    """Add `per-actor` ε-greedy actions to noisy networks, whose noise shrinks as they learn."""
    resample: Annotated[Literal["episode", "step"], REQUIRES_NOISY] = "episode"
    """How often an actor draws new noise for an environment."""
    target_noise: Annotated[bool, REQUIRES_NOISY] = False
    """Compute the TD target with independent noise. `false` uses the mean weights."""

    @property
    def uses_per_actor_levels(self) -> bool:
        """Whether each environment has its own fixed ε or noise scale."""
        return self.kind == "per-actor" or (self.kind == "noisy" and self.ladder)

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.kind == "epsilon" and max(self.start, self.end) > 1:
            raise UsageError(
                f"exploration.start={self.start:g} and exploration.end={self.end:g} are "
                "probabilities when exploration.kind is epsilon: both must be at most 1"
            )
        if self.decay == "exponential" and self.end == 0:
            raise UsageError("exploration.end must be above 0 for an exponential decay")
        return self


class DemonstrationSettings(Section):
    """The `demonstrations.*` settings."""

    path: Annotated[str, BeforeValidator(_convert_path)] | None = None
    """A local Minari dataset to learn from: its directory, or its id."""
    ratio: Annotated[Positive, Field(le=4), REQUIRES_REPLAY] = 0.25
    """Demonstrated transitions that are added to a batch, for each one from replay."""
    cloning_steps: Annotated[NonNegativeInt, REQUIRES_NO_REPLAY] = 10_000
    """Behavior cloning follows the updates of this many first environment steps."""


class EvalSettings(Section):
    """The `eval.*` settings."""

    every: PositiveInt | None = None
    """Steps between evaluations. Default: √(steps so far × evaluation steps), at least 5,000."""
    episodes: Annotated[PositiveInt, Field(le=100_000)] = 10
    """Episodes in a periodic evaluation."""
    kwargs: dict[str, Any] = {}
    """Entries that override those of `env.kwargs` in evaluation, for held-out scenarios."""
    deterministic: Annotated[bool | None, REQUIRES_STOCHASTIC_POLICY] = None
    """`true` evaluates greedy actions, and `false` sampled ones. Default: whichever is better."""
    max_steps: PositiveInt | None = None
    """Cut evaluation episodes here, which then cannot solve. Default: the time limit, or 10,000."""

    @property
    def always_samples(self) -> bool:
        """Whether `deterministic` is false, as opposed to true or unset."""
        return self.deterministic is False


class CheckpointSettings(Section):
    """The `checkpoint.*` settings."""

    seconds: Positive = 60
    """Seconds between checkpoints."""
    keep: PositiveInt = 3
    """The number of checkpoints to keep, besides the best weights."""
    replay: Annotated[bool, REQUIRES_REPLAY] = True
    """Save the replay buffer too. It needs as much disk as memory, and briefly twice that."""


class MetricsSettings(Section):
    """The `metrics.*` settings."""

    port: Annotated[NonNegativeInt, Field(le=65535)] | None = 0
    """The Prometheus endpoint's port. 0 takes a free port; `null` disables the endpoint."""
    host: str = "127.0.0.1"
    """The address on which the endpoint listens. It has no authentication."""
    seconds: Positive = 1
    """Seconds between lines of `metrics.jsonl`."""
    tensorboard: bool = False
    """Also write TensorBoard events, to `tensorboard/` in the run directory."""


class ClusterSettings(Section):
    """The `cluster.*` settings."""

    wait_seconds: NonNegative = 20
    """Seconds to wait for free resources on a cluster, unless its autoscaler can add them."""


class RedisSettings(Section):
    """The `redis.*` settings."""

    url: Annotated[str, Field(pattern=r"^rediss?://")] | None = Field(default=None, repr=False)
    """`redis://HOST:PORT/DB`, or `rediss://…` for TLS. The password is `QFLEET_REDIS_PASSWORD`."""

    @field_serializer("url")
    def _serialize_url(self, url: str | None) -> str | None:
        return url and remove_password(url)


def remove_password(url: str) -> str:
    """Return `url` without a password in its user information or its query."""
    url = re.sub(r"^(\w+://)?([^:/@]*):.*@", r"\1\2@", url).replace("://@", "://")
    return re.sub(r"(?<=[?&])\w*password=[^&]*&?", "", url).rstrip("?&")


class AlgorithmSettings(Section):
    """The `algorithm.*` settings that every algorithm has.

    A subclass adds its own fields. Its class variables and methods tell the planner and the
    runners what the algorithm needs, without importing torch.

    Attributes:
        implementation: The import path of a built-in algorithm's `Algorithm`.
        buffer_type: The buffer between actors and learners.
        action_kinds: The kinds of action space that the algorithm supports.
        uses_network: Whether the `network.*` settings apply.
        has_stochastic_policy: Whether its network has `sample_action`, with which it explores.
        supports_recurrence: Whether `network.recurrent` applies.
        acts_on_gpu: Whether actors can use a GPU.
        single_learner_reason: Why `learner.count` must be 1, or None if it need not be.
    """

    implementation: ClassVar[str]
    buffer_type: ClassVar[BufferType]
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("discrete", "continuous")
    uses_network: ClassVar[bool] = True
    has_stochastic_policy: ClassVar[bool] = False
    supports_recurrence: ClassVar[bool] = False
    acts_on_gpu: ClassVar[bool] = True
    single_learner_reason: ClassVar[str | None] = None

    name: Annotated[str, Mutability.FIXED]
    """The name of an algorithm's preset, such as `apex`, or the import path of a custom one."""
    gamma: Annotated[UnitInterval, Mutability.FIXED] = 0.99
    """The discount factor γ."""
    lr: Annotated[Positive, Mutability.LIVE] = 1e-3
    """The learning rate."""
    lr_decay: bool = True
    """Decay the learning rate linearly, to 1% at the end of the run."""

    def get_rollout_steps(self) -> int | None:
        """Return the steps of all environments in one synchronous iteration, if there is one."""
        return None

    def get_batch_size(self) -> int | None:
        """Return the transitions in one update, or None if an update takes a whole sample."""
        return None

    def estimate_update_count(self, config: Config) -> float:
        """Return the number of updates in the whole run, or infinity if it is unknown."""
        return math.inf

    def get_outputs_per_choice(self) -> int:
        """Return the network's outputs for each discrete choice, for the memory estimate."""
        return 1

    def get_network_count(self) -> int:
        """Return the number of separate stacks of hidden layers, for the memory estimate."""
        return 1

    @classmethod
    def adapt_spec(cls, spec: EnvironmentSpec) -> EnvironmentSpec:
        """Return `spec` as the network of a new run should see it."""
        return spec

    def check_config(self, config: Config) -> None:
        """Raise `UsageError` if a setting in another section conflicts with this algorithm."""

    def get_training_warning(self, metrics: dict[str, Any], progress: float) -> str | None:
        """Return a warning about a line of `metrics.jsonl`, if any. `progress` runs from 0 to 1."""
        return None

    @classmethod
    def get_incompatibility(cls, spec: EnvironmentSpec) -> str | None:
        """Return why the algorithm cannot train on `spec`, as a predicate, or None if it can."""
        if spec.action.kind not in cls.action_kinds:
            return f"needs {cls.action_kinds[0]} actions, and these are {spec.action.kind}"
        if cls.uses_network and sum(spec.category_counts) * spec.stack_size > MAX_ONE_HOT_INPUTS:
            return f"would need more than {MAX_ONE_HOT_INPUTS:,} one-hot inputs for the observation"
        return None


@dataclass(frozen=True)
class StoredArguments:
    """The stored form of the settings that may hold any Python object, such as `env.kwargs`.

    Attributes:
        values: JSON values, by dotted key.
        files: The arrays of each file that they refer to, by its path in the run directory.
        credentials: The strings that were left out, and that no message may show.
    """

    values: dict[str, Any]
    files: dict[str, dict[str, Any]]
    credentials: set[str] = field(repr=False)


class Config(Section):
    """All settings of a run. A dotted key, such as `replay.ratio`, names a setting in a section."""

    seed: Annotated[NonNegativeInt, Mutability.FIXED] = 0
    """Seeds the environments, network initialization, exploration and replay sampling."""
    steps: PositiveInt = 1_000_000
    """Total environment steps of all actors. Schedules run over this many steps."""
    runner: Literal["ray", "local"] = "ray"
    """`ray` gives each component a process. `local` uses one process, and is reproducible."""
    init: Annotated[str, BeforeValidator(_convert_path)] | None = None
    """Warm start: the directory of another run, whose best weights initialize this one."""
    callbacks: list[str | WrapperWithArguments] = []
    """Import paths of `qfleet.Callback` classes. With arguments: `{module:Name: {key: value}}`."""
    env: Annotated[EnvSettings, Mutability.FIXED]
    algorithm: SerializeAsAny[AlgorithmSettings]
    network: Annotated[NetworkSettings, REQUIRES_NETWORK, Mutability.FIXED] = Field(
        default_factory=NetworkSettings
    )
    exploration: Annotated[ExplorationSettings, REQUIRES_EXPLORATION] = Field(
        default_factory=ExplorationSettings
    )
    actors: ActorSettings = Field(default_factory=ActorSettings)
    replay: Annotated[ReplaySettings, REQUIRES_REPLAY] = Field(default_factory=ReplaySettings)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    demonstrations: DemonstrationSettings = Field(default_factory=DemonstrationSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    stop: StopSettings = Field(default_factory=StopSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    redis: RedisSettings = Field(default_factory=RedisSettings)

    _stored_arguments: StoredArguments | None = PrivateAttr(default=None)
    _user_keys: list[str] = PrivateAttr(default_factory=list)

    @property
    def user_keys(self) -> list[str]:
        """The keys that the user's files and overrides set, as opposed to presets and defaults."""
        return self._user_keys

    @property
    def stored_arguments(self) -> StoredArguments | None:
        """It is set once the arguments are resolved, because environments may modify them."""
        return self._stored_arguments

    @stored_arguments.setter
    def stored_arguments(self, arguments: StoredArguments) -> None:
        self._stored_arguments = arguments

    def copy_sections(self) -> Self:
        """Return a copy whose settings can be assigned. It shares their values, such as kwargs."""
        sections = {name: value.model_copy() for name, value in self if isinstance(value, Section)}
        return self.model_copy(update=sections)

    @property
    def eval_env(self) -> EnvSettings:
        """`env`, with `eval.kwargs` applied."""
        return self.env.model_copy(update={"kwargs": self.env.kwargs | self.eval.kwargs})

    @property
    def replay_sequence_length(self) -> int | None:
        """The learned steps of a sequence in replay, or None if there is no sequence replay."""
        has_sequences = self.algorithm.buffer_type.is_replay and self.network.state_size
        return self.get_value("algorithm.sequence_length") if has_sequences else None

    @property
    def replay_lookahead(self) -> int:
        """The steps past a segment that an actor needs before it can send the segment to replay."""
        key = "algorithm.burn_in" if self.replay_sequence_length else "algorithm.n_step"
        return self.get_value(key)

    @property
    def demonstration_batch_size(self) -> int:
        """The demonstrated transitions that each learner adds to a batch, if there are any."""
        batch_size = self.get_value("algorithm.batch_size") // self.learner.count
        return math.ceil(self.demonstrations.ratio * batch_size)

    @property
    def has_custom_torch_code(self) -> bool:
        """Whether the algorithm or the encoder is the user's own."""
        return ":" in self.algorithm.name or bool(self.network.encoder)

    def get_value(self, key: str) -> Any:
        """Return the setting with the dotted `key`."""
        section, _, name = key.rpartition(".")
        return getattr(getattr(self, section) if section else self, name)

    def set_value(self, key: str, value: Any) -> None:
        """Assign the setting with the dotted `key`, without validation."""
        section, _, name = key.rpartition(".")
        setattr(getattr(self, section) if section else self, name, value)

    def get_unused_reason(self, key: str) -> str | None:
        """Return why this config ignores the setting `key`, or None if the setting applies."""
        for rule in self._list_rules(key):
            if isinstance(rule, Requires) and (reason := rule.get_unused_reason(self)):
                return reason
        return None

    def get_mutability(self, key: str) -> Mutability:
        """Return when the setting `key` may change."""
        declared = [rule for rule in self._list_rules(key) if isinstance(rule, Mutability)]
        return declared[-1] if declared else Mutability.ON_RESUME

    def _list_rules(self, key: str) -> list[Any]:
        """Return the annotations of `key`'s section, then those of its field."""
        section, _, name = key.partition(".")
        rules = list(Config.model_fields[section].metadata)
        # A subclass that redeclares a field, to change its default, keeps the inherited rules.
        for model in reversed(type(getattr(self, section)).__mro__):
            if issubclass(model, Section) and (info := model.model_fields.get(name)):
                rules += info.metadata
        return rules
