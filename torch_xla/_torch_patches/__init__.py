"""Every change that Lockstep makes to PyTorch's Python side, each with its reason.

tests/torch_patches fails when one no longer applies or is no longer needed.
"""

from torch_xla._torch_patches import (
    accelerator,
    autocast,
    backward,
    batch_norm,
    checkpoint,
    chunked_loss,
    flex_attention,
    generator,
    groups,
    loops,
    optimizers,
    profiler,
    serialization,
    sharding,
    sparse_gradients,
    tensor_types,
    tracing,
)


def apply() -> None:
    for patch in (
        accelerator,
        autocast,
        backward,
        batch_norm,
        checkpoint,
        chunked_loss,
        flex_attention,
        generator,
        groups,
        loops,
        optimizers,
        profiler,
        serialization,
        sharding,
        sparse_gradients,
        tensor_types,
        tracing,
    ):
        patch.apply()
