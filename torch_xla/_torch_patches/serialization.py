"""Lets `torch.load(map_location='xla')` work. PyTorch knows only a fixed list of devices."""

import torch

# Any that PyTorch does not use; equal priorities cannot be sorted.
_PRIORITY = 77


def _tag(storage: torch.UntypedStorage) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    if location.partition(":")[0] != "xla":
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(location).untyped_storage()


def apply() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)  # type: ignore[arg-type]
