"""The back end of `torch.compile`: a traced graph's ops join the program that is being recorded.

Forward, backward and the optimizer thus compile together, as they do without torch.compile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from torch_xla._execution import steps
from torch_xla._extension import _C


def uses_the_device(graph_module: GraphModule) -> bool:
    examples = tree_leaves([node.meta.get("example_value") for node in graph_module.graph.nodes])
    return any(isinstance(each, torch.Tensor) and each.device.type == "xla" for each in examples)


def _checkpointed(part: GraphModule, *inputs: Any, **options: Any) -> Any:
    context = part.meta.get("_checkpoint_context_fn", checkpoint.noop_context_fn)
    keeps_draws = options.get("preserve_rng_state", True)
    return checkpoint.checkpoint(
        part, *inputs, use_reentrant=False, preserve_rng_state=keeps_draws, context_fn=context
    )


def _restore_checkpoints(graph_module: GraphModule) -> None:
    """Dynamo's stand-in leaves it to a later compiler to repeat the random draws."""
    for part in graph_module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = _checkpointed
            part.recompile()


def replaying(graph_module: GraphModule, args: Sequence[Any]) -> Callable[..., Any]:
    _restore_checkpoints(graph_module)

    def run(*inputs: Any) -> Any:
        if _C.mode() != _C.Mode.EAGER:
            return graph_module(*inputs)
        with steps.Region(full_graph=False, name=None, most_programs=None):
            return graph_module(*inputs)

    return run
