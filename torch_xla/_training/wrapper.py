"""A module that stands in for its only child."""

from typing import Any

from torch import nn


class Wrapper(nn.Module):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            child = next(iter(vars(self).get("_modules", {}).values()), None)
            if child is None or name.startswith("__"):
                raise
            return getattr(child, name)

    def __getitem__(self, key: Any) -> Any:
        return next(self.children())[key]  # type: ignore[index]
