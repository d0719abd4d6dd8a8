"""What PyTorch's own back ends for XLA call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla._execution import traced_graphs


def extract_compiled_graph(
    graph_module: torch.fx.GraphModule, args: Sequence[Any]
) -> Callable[..., Any]:
    return traced_graphs.replaying(graph_module, args)
