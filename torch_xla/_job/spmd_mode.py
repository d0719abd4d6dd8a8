"""SPMD mode, in which all devices of the job are one, and the compiler partitions each program."""

from torch_xla._extension import _C
from torch_xla._settings import choices


class TooLateError(RuntimeError):
    pass


def is_on() -> bool:
    return _C.partitions() if _C.is_started() else choices.partitions()


def turn_on() -> None:
    if _C.is_started() and not is_on():
        raise TooLateError(
            "use_spmd must be called before the xla device is first used. Move the call to the top "
            "of the program, or set XLA_USE_SPMD=1."
        )
    choices.choose_partitioning()


def require(what: str) -> None:
    if not is_on():
        raise RuntimeError(
            f"{what} needs SPMD mode. Call torch_xla.runtime.use_spmd() before the device is "
            "first used, or set XLA_USE_SPMD=1."
        )


def refuse(what: str, advice: str) -> None:
    if is_on():
        raise RuntimeError(
            f"{what} cannot be used in SPMD mode, where a process drives all its devices as one. "
            + advice
        )
