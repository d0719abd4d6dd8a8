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
    done: dict[int, tuple[Any, Any]] = {}

    def visit(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item, item  # Ends a cycle, and keeps the id from being reused.
            new = convert(item) if isinstance(item, kind) else rebuild(item)
            done[id(item)] = item, new
        return done[id(item)][1]

    def changes(entries: Any) -> dict[Any, Any]:
        return {key: new for key, old in entries if (new := visit(old)) is not old}

    def rebuild(item: Any) -> Any:
        if isinstance(item, tuple | set | frozenset):
            if not changes(enumerate(item)):
                return item
            return getattr(item, "_make", type(item))([visit(part) for part in item])
        entries = {}
        if isinstance(item, dict | UserDict | list):
            entries = changes(enumerate(item) if isinstance(item, list) else item.items())
        attributes = {}
        if not isinstance(item, (*_OPAQUE, UserDict)):
            attributes = changes(getattr(item, "__dict__", {}).items())
        if not entries and not attributes:
            return item
        duplicate = copy.copy(item)
        for key, new in entries.items():
            duplicate[key] = new
        if attributes:
            vars(duplicate).update(attributes)
        return duplicate

    return visit(data)
