"""A pickle names a class or a function by its module, so the released names stay whatever moves.

Setting `__module__` matters as much as the import: `torch.load` matches an allowed class by it.
"""

import sys

from torch_xla._device import devices
from torch_xla._diagnosis import explain
from torch_xla._execution import closures, steps
from torch_xla._training import collectives, data_parallel, meetings, saving, transfers

_RELEASED_AS = {
    "torch_xla._closures": closures,
    "torch_xla._devices": devices,
    "torch_xla._explain": explain,
    "torch_xla._steps": steps,
    "torch_xla.core._collectives": collectives,
    "torch_xla.core._meetings": meetings,
    "torch_xla.core._saving": saving,
    "torch_xla.core._training": data_parallel,
    "torch_xla.core._transfers": transfers,
}


def keep() -> None:
    for name, module in _RELEASED_AS.items():
        sys.modules[name] = module
        for item in vars(module).values():
            if callable(item) and getattr(item, "__module__", None) == module.__name__:
                item.__module__ = name
