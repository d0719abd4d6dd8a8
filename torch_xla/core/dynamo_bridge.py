"""What `torch.compile(backend='openxla')` calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla._execution import steps
from torch_xla._extension import _C


def extract_compiled_graph(
    graph_module: torch.fx.GraphModule, args: Sequence[Any]
) -> Callable[..., Any]:
    """Replays the graph's ops on the device, where they join the program that is being recorded.

    Forward, backward and the optimizer thus compile together, as they do without torch.compile.
    """

    def run(*inputs: Any) -> Any:
        if _C.mode() != _C.Mode.EAGER:
            return graph_module(*inputs)
        with steps.Region(full_graph=False, name=None, most_programs=None):
            return graph_module(*inputs)

    return run
