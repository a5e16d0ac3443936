"""`qfleet check`, which describes a run without starting it."""

from dataclasses import dataclass
from statistics import fmean

from qfleet.system.resources import get_local_resources
from qfleet.trainer.actor_planner import SLOW_STEP_SECONDS
from qfleet.trainer.demonstration_loader import load_demonstrations
from qfleet.trainer.memory import estimate_memory, format_memory
from qfleet.trainer.planner import format_seed_warning, format_slow_step_settings, prepare_run
from qfleet.trainer.replay_planner import format_replay_size
from qfleet.trainer.warm_start import create_warm_start_state
from qfleet.utils.text_format import format_number
from qfleet_actors.envs.profiler import EnvironmentProfile, profile_environment
from qfleet_core.action_spec import ActionSpec
from qfleet_core.algorithms.base import build_network
from qfleet_core.run_plan import RunPlan
from qfleet_core.settings import Config
from qfleet_core.specs import ObservationSpec

PROFILE_STEPS = 3_000
PROFILE_SECONDS = 5.0

# A label and its text.
type Line = tuple[str, str]


@dataclass(frozen=True)
class DryRunResult:
    """The `lines` to print, and the `problems` with the environment that make the check fail."""

    lines: list[Line]
    problems: list[str]


def check_config(config: Config) -> DryRunResult:
    """Plan the run, build its network, and run its environment with random actions."""
    plan = prepare_run(config)
    profile = profile_environment(plan.config.env, PROFILE_STEPS, PROFILE_SECONDS, is_strict=True)
    lines = [*_describe_model(plan), *_describe_profile(profile), *_describe_components(plan)]
    if warning := format_seed_warning(plan):
        lines.append(("warning", warning))
    if not profile.episode_returns:
        text = f"the episode did not end in {profile.step_count:,} random steps"
        lines.append(("warning", f"{text}. If it never does, set env.max_episode_steps."))
    if not profile.has_reward:
        text = f"no reward was seen in {profile.step_count:,} random steps"
        remedy = "Try env.train_wrappers that shape it, demonstrations, or bootstrapped-dqn."
        lines.append(("warning", f"{text}, so training may see none either. {remedy}"))
    return DryRunResult(lines, list(profile.validation_warnings.values()))


def _describe_model(plan: RunPlan) -> list[Line]:
    config = plan.config
    spec = plan.spec
    lines = [("observation", _format_leaf(leaf, spec.stack_size)) for leaf in spec.observations]
    mask_text = ", masked" if spec.has_action_mask else ""
    lines.append(("action", _format_action(spec.action) + mask_text))
    parameter_count = sum(p.numel() for p in build_network(config, spec).parameters())
    lines.append(("network", f"{config.algorithm.name}, {parameter_count:,} parameters"))
    if config.demonstrations.path:
        step_count = load_demonstrations(plan).valid.sum()
        lines.append(("demonstrated", f"{step_count:,} steps"))
    if config.init:
        create_warm_start_state(plan, config.init)
        lines.append(("warm start", f"from {config.init}"))
    return lines


def _describe_profile(profile: EnvironmentProfile) -> list[Line]:
    steps_per_second = profile.env_count * profile.step_count / profile.step_seconds
    lines = [("speed", f"{steps_per_second:,.0f} steps/s, with every step checked")]
    if returns := profile.episode_returns:
        episodes = f"{len(returns)} episodes in {profile.step_count:,} steps"
        lines.append(("random policy", f"return {format_number(fmean(returns))} over {episodes}"))
    return lines


def _describe_components(plan: RunPlan) -> list[Line]:
    config = plan.config
    resources = get_local_resources()
    process = "in this process" if config.runner == "local" else "in a Ray process"
    lines = [
        ("machine", f"{resources.cores} cores, {resources.memory_bytes / 1e9:.1f} GB free"),
        ("memory", format_memory(estimate_memory(plan))),
        ("actors", f"{plan.actor_count} of {config.actors.envs} environments, each {process}"),
        ("workers", f"{config.actors.workers} for each actor, inference on {plan.actor_device}"),
    ]
    if plan.step_time.wall_seconds >= SLOW_STEP_SECONDS:
        lines.append(("slow steps", format_slow_step_settings(plan)))
    if plan.shard:
        lines.append(("replay", format_replay_size(plan)))
        lines.append(("shards", f"{plan.buffer_count}, each {process}"))
    else:
        lines.append(("queue", process))
    lines.append(("learner", f"{config.learner.count} on {plan.learner_device}, each {process}"))
    if plan.learner_device != "cpu":
        text = f"about {plan.update_bytes / 1e9:.2f} GB for updates"
        if plan.may_cache_frames:
            text += f", and {plan.frame_cache_bytes / 1e9:.2f} GB for the frame cache if it fits"
        lines.append(("GPU memory", text))
    lines.append(("evaluator", f"{config.eval.episodes} episodes each time, {process}"))
    return lines


def _format_leaf(leaf: ObservationSpec, stack_size: int) -> str:
    if leaf.kind == "image":
        interpretation = f"an image of {'×'.join(map(str, leaf.frame_shape))}"
    elif leaf.kind == "index":
        interpretation = f"categories, {list(leaf.category_counts)}"
    elif leaf.has_entities:
        interpretation = f"up to {leaf.shape[0]} entities in any order"
    else:
        interpretation = "numbers"
    path = leaf.name.removeprefix("observation")
    text = f"{path} {leaf.dtype} {list(leaf.shape)} as {interpretation}".lstrip()
    return text + (f", a stack of {stack_size}" if stack_size > 1 else "")


def _format_action(spec: ActionSpec) -> str:
    if spec.parts:
        return "; ".join(f"{list(path)} {_format_action(part)}" for path, part in spec.parts)
    if spec.kind == "discrete":
        return f"discrete, choices {list(spec.choice_counts)}" + (
            ", joint" if spec.is_joint else ""
        )
    bounds = zip(spec.low, spec.high, strict=True)
    return "continuous, in " + ", ".join(f"[{low:g}, {high:g}]" for low, high in bounds)
