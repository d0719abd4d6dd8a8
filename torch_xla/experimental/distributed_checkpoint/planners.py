"""Each process writes and reads the blocks that its devices hold, each once and without padding."""

import math
from typing import Any

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    ReadItem,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from torch_xla._extension import _C
from torch_xla.distributed.spmd.xla_sharded_tensor import XLAShardedTensor


def _corner(tile: Tensor, sizes: Size) -> Tensor:
    return tile[tuple(map(slice, sizes))]


class Blocks:
    """This process's part of an xla tensor, in the form that the default planners take."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor = tensor.detach()
        self._shape, self._dtype = tensor.shape, tensor.dtype
        tiling = _C.tiling_of(tensor)
        self._tiling = tiling if tiling and max(tiling.counts, default=1) > 1 else None
        # By device, where its block starts and how large it is.
        self._places = [(Size([0] * tensor.dim()), tensor.shape)]
        if self._tiling:
            blocks = (self._tiling.block(tensor.shape, rank) for rank in _C.local_ranks())
            self._places = [(Size(starts), Size(sizes)) for starts, sizes in blocks]
        self._sizes = {at: n for at, n in self._places if n.numel() or not self._tiling}
        self._missing = sum(sizes.numel() for sizes in self._sizes.values())
        self._copies: dict[Size, Tensor] = {}

    def size(self) -> Size:
        return self._shape

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(*place) for place in self._sizes.items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self._dtype), self._shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def download(self) -> "Blocks":
        """From then on it does not follow the tensor, nor keep its memory."""
        if not self._copies:
            tiles = _C.download_tiles(self._tensor)[1] if self._tiling else [self._tensor.cpu()]
            for (starts, sizes), tile in zip(self._places, tiles, strict=True):
                if sizes == self._sizes.get(starts):
                    self._copies[starts] = _corner(tile, sizes).clone()
            self._tensor = torch.empty(0)
        return self

    def take(self, starts: Size) -> Tensor:
        return self.download()._copies[starts]

    def room_for(self, starts: Size) -> Tensor:
        if starts not in self._copies:
            counts = self._tiling.counts if self._tiling else [1] * len(self._shape)
            padded = [math.ceil(n / count) for n, count in zip(self._shape, counts, strict=True)]
            self._copies[starts] = torch.zeros(padded, dtype=self._dtype)
        return self._copies[starts]

    def note_arrival(self, elements: int) -> None:
        self._missing -= elements
        if self._missing > 0:
            return
        tiles = [self.room_for(starts) for starts, _ in self._places]
        if self._tiling:
            _C.upload_tiles(self._tensor, self._tiling, tiles)
            torch.autograd.graph.increment_version(self._tensor)
        else:
            self._tensor.copy_(tiles[0])
        self._copies.clear()


def is_on_device(value: object) -> bool:
    plain = Tensor, torch.nn.Parameter, XLAShardedTensor
    return isinstance(value, Tensor) and type(value) in plain and value.device.type == "xla"


def _in_blocks(flat: dict[str, Any]) -> dict[str, Any]:
    _C.sync()  # Only then are the tilings known.
    return {key: Blocks(value) if is_on_device(value) else value for key, value in flat.items()}


class SPMDSavePlanner(DefaultSavePlanner):
    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        if any(map(is_on_device, self.state_dict.values())):
            self.state_dict = _in_blocks(self.state_dict)

    def lookup_object(self, index: MetadataIndex) -> Any:
        found = self.state_dict[index.fqn]
        if isinstance(found, Blocks) and index.offset is not None:
            return found.take(index.offset)
        return super().lookup_object(index)


class SPMDLoadPlanner(DefaultLoadPlanner):
    """Tensors keep the shardings that they have, whichever they were saved with."""

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(*args, **kwargs)
        self.state_dict = _in_blocks(self.state_dict)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        found = self.state_dict[index.fqn]
        if isinstance(found, Blocks) and index.offset is not None:
            return found.room_for(index.offset)
        return super().lookup_tensor(index)

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        if isinstance(found := self.state_dict[read_item.dest_index.fqn], Blocks):
            found.note_arrival(tensor.numel())
