"""Every change that Lockstep makes to PyTorch's Python side, each with its reason.

tests/torch_patches fails when one no longer applies or is no longer needed.
"""

from torch_xla._torch_patches import (
    backward,
    batch_norm,
    checkpoint,
    chunked_loss,
    generator,
    groups,
    optimizers,
    profiler,
    serialization,
    sharding,
    tracing,
)


def apply() -> None:
    for patch in (
        backward,
        batch_norm,
        checkpoint,
        chunked_loss,
        generator,
        groups,
        optimizers,
        profiler,
        serialization,
        sharding,
        tracing,
    ):
        patch.apply()
