"""Copies a nested structure with its leaves of one type converted."""

import copy
import types
from collections import UserDict
from collections.abc import Callable
from typing import Any, TypeVar

_Leaf = TypeVar("_Leaf")

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def map_leaves(
    data: Any, kind: type[_Leaf] | types.UnionType, convert: Callable[[_Leaf], Any]
) -> Any:
    """Walks containers and attributes. Types and shared references are kept, and a part in which
    nothing changed is not copied."""
    return _Walk(kind, convert).visit(data)


class _Walk:
    """Closures that call each other would form a cycle, which would hold the tensors until Python's
    collector ran. Programs would then have to return them in some steps and not in others."""

    def __init__(self, kind: type | types.UnionType, convert: Callable[[Any], Any]) -> None:
        self._kind, self._convert = kind, convert
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, item: Any) -> Any:
        if id(item) not in self._done:
            self._done[id(item)] = item, item  # Ends a cycle, and keeps the id from being reused.
            new = self._convert(item) if isinstance(item, self._kind) else self._rebuild(item)
            self._done[id(item)] = item, new
        return self._done[id(item)][1]

    def _changes(self, entries: Any) -> dict[Any, Any]:
        return {key: new for key, old in entries if (new := self.visit(old)) is not old}

    def _rebuild(self, item: Any) -> Any:
        if isinstance(item, tuple | set | frozenset):
            if not self._changes(enumerate(item)):
                return item
            return getattr(item, "_make", type(item))([self.visit(part) for part in item])
        entries = {}
        if isinstance(item, dict | UserDict | list):
            entries = self._changes(enumerate(item) if isinstance(item, list) else item.items())
        attributes = {}
        if not isinstance(item, (*_OPAQUE, UserDict)):
            attributes = self._changes(getattr(item, "__dict__", {}).items())
        if not entries and not attributes:
            return item
        duplicate = copy.copy(item)
        for key, new in entries.items():
            duplicate[key] = new
        if attributes:
            vars(duplicate).update(attributes)
        return duplicate
