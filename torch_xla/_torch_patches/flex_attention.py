"""Lets `flex_attention` run on the device. It accepts a fixed list of them."""

from typing import Any

from torch import Tensor

from torch_xla._torch_patches import after_import


def _accept_xla(module: Any) -> None:
    validate = module._validate_device

    def validate_others(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "xla":
            validate(query, key, value)

    module._validate_device = validate_others


def apply() -> None:
    after_import.change("torch.nn.attention.flex_attention", _accept_xla)
