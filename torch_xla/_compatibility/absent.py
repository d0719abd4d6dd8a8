"""For upstream's modules that clients import unguarded, but that Lockstep does not implement."""

from collections.abc import Callable
from typing import NoReturn


def refusing(module: str) -> Callable[[str], type]:
    """A module's `__getattr__`. Any name imports and can be a base or a type; a call raises."""
    made: dict[str, type] = {}

    def get(name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        def refuse(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(
                f"Lockstep has no {module}.{name}. Shard with PyTorch's own DTensor and FSDP2, on "
                "a mesh from init_device_mesh('xla', ...)."
            )

        return made.setdefault(name, type(name, (), {"__new__": refuse}))

    return get
