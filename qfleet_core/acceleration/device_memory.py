"""Turns a GPU's lack of memory into an error that names what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qfleet_core.errors import RunError


@contextmanager
def explain_out_of_memory(role: str, remedy: str) -> Iterator[None]:
    """Raise `RunError` with `remedy` if the GPU runs out of memory in this context."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        sizes = ". ".join(str(error).split(". ")[1:3])  # What was asked for, and what is free.
        raise RunError(f"{role} ran out of GPU memory. {remedy} {sizes}") from None
