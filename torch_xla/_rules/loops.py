"""Loops on the device, whose programs do not grow with the number of passes.

A body takes the number of the pass and what the last one returned. It is called once, must change
no tensor from outside and read none on the host, and its indices are not checked.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from torch_xla._extension import _C

Body = Callable[..., Sequence[Tensor]]


def repeat(passes: int, body: Body, *initial: Tensor) -> list[Tensor]:
    return _C.loop(passes, list(initial), lambda given: list(body(*given)), False, False)


def repeat_while(body: Body, condition: Tensor, *initial: Tensor) -> list[Tensor]:
    """The body returns the next condition before the rest, and is not given the last one."""
    most_passes = 1 << 31

    def without_condition(given: list[Tensor]) -> list[Tensor]:
        return list(body(given[0], *given[2:]))

    return _C.loop(most_passes, [condition, *initial], without_condition, True, False)[1:]
