"""Mixed precision."""

import torch
from torch import nn

from qfleet_core.networks.encoders import ImageEncoder
from qfleet_core.networks.mlp import MLP
from qfleet_core.run_plan import RunPlan

MIN_MIXED_PRECISION_BATCH_SIZE = 64


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 natively."""
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    if device.type == "cuda":
        # An actor on a CPU node cannot ask the learner's GPU.
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(
            including_emulation=False
        )
    return True


def uses_mixed_precision(plan: RunPlan, is_learner: bool) -> bool:
    """Return whether an actor or the learner should call `enable_mixed_precision`.

    Small batches gain nothing from it. On-policy actors must compute as their learner does, or the
    first probability ratio is not 1, so they use it only if all their devices support it.
    """
    if not plan.config.learner.mixed_precision:
        return False
    if plan.buffer_type.is_replay:
        batch_size = (plan.config.algorithm.get_batch_size() or 0) if is_learner else 0
        return bool(plan.spec.images) or batch_size >= MIN_MIXED_PRECISION_BATCH_SIZE
    devices = {plan.learner_device, plan.actor_device, plan.get_actor_device(plan.actor_count - 1)}
    return bool(plan.spec.images) and all(supports_bfloat16(torch.device(d)) for d in devices)


def enable_mixed_precision(network: nn.Module, device: torch.device) -> None:
    """Compute convolutions and wide hidden layers in bfloat16, if `device` supports it.

    Output layers stay in float32, because the Q-values of two actions often differ only in the
    third digit.
    """
    if supports_bfloat16(device):
        for module in network.modules():
            if isinstance(module, ImageEncoder | MLP):
                module.enable_bfloat16()
