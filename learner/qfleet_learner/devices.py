"""Selects and checks the learner's device, and decides what fits into its memory."""

import logging

import torch

from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan

logger = logging.getLogger("qfleet")

# What a frame cache leaves free besides the updates' memory, for actors and for CUDA's libraries.
RESERVED_GPU_BYTES = 2_000_000_000


def select_device(name: str) -> torch.device:
    """Return the device `cpu`, `cuda` or `cuda:N`. A GPU becomes the current device.

    Raises:
        UsageError: If the GPU does not exist.
    """
    device = torch.device(name)
    if device.type == "cuda":
        _check_gpu_exists("learner.device", name)
        torch.cuda.set_device(device.index or 0)
    return device


def check_local_devices(plan: RunPlan) -> None:
    """Raise `UsageError` unless this machine has the GPUs that `plan` uses."""
    _check_gpu_exists("learner.device", plan.learner_device)
    _check_gpu_exists("actors.device", plan.actor_device)
    learner_count = plan.config.learner.count
    gpu_count = torch.cuda.device_count()
    if plan.learner_device != "cpu" and learner_count > gpu_count:
        raise UsageError(f"learner.count is {learner_count}, but there are {gpu_count} GPUs")


def should_cache_frames(plan: RunPlan, device: torch.device) -> bool:
    """Return whether to create a frame cache. By default it must leave room for the updates."""
    if not plan.may_cache_frames or plan.config.learner.frame_cache or device.type != "cuda":
        return plan.may_cache_frames
    spare_bytes = torch.cuda.mem_get_info(device)[0] - plan.update_bytes - RESERVED_GPU_BYTES
    if plan.frame_cache_bytes > spare_bytes:
        logger.warning(
            f"the frame cache needs {plan.frame_cache_bytes / 1e9:.1f} GB, and the GPU has "
            f"{max(spare_bytes, 0) / 1e9:.1f} GB to spare, so updates are slower without it. "
            "Lower replay.capacity."
        )
    return plan.frame_cache_bytes <= spare_bytes


def _check_gpu_exists(key: str, name: str) -> None:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"{key} is {name}, but torch finds {count} GPUs")
