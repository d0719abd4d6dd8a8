"""Takes checkpoints at intervals and on SIGTERM, and keeps the latest."""

import collections
import concurrent.futures
import copy
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.stateful import Stateful

from torch_xla import runtime
from torch_xla._extension import _C
from torch_xla.experimental.distributed_checkpoint import planners

# Written last, with the time. A folder without it holds no checkpoint.
_SEAL = ".complete"


def _snapshot(state: Any) -> Any:
    if planners.is_on_device(state):
        return planners.Blocks(state).download()
    if isinstance(state, dict):
        return {key: _snapshot(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_snapshot, state))
    return state.detach().clone() if torch.is_tensor(state) else copy.deepcopy(state)


class CheckpointManager:
    """Keeps a folder for each step under `path`, which may be a URL that fsspec knows.

    `max_to_keep` of 0 keeps all. With `chkpt_on_preemption`, SIGTERM no longer ends the process:
    the next call of `save` saves, and `reached_preemption` tells the loop to stop. Several
    processes need a default process group, which in SPMD mode is gloo's.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if not os.fspath(path).strip():
            raise ValueError("CheckpointManager: the path is empty")
        if save_interval < 1 or max_pending_async < 1 or (max_to_keep or 0) < 0:
            raise ValueError(
                f"CheckpointManager: save_interval is {save_interval} and max_pending_async is "
                f"{max_pending_async}, which must be above 0; max_to_keep is {max_to_keep}, which "
                "must not be below"
            )
        if runtime.process_count() > 1 and not dist.is_initialized():
            raise RuntimeError(
                "CheckpointManager: several processes must call init_process_group first"
            )
        self._files, self._root = fsspec.url_to_fs(os.fspath(path).strip())
        self._is_local = "file" in self._files.protocol
        self.base_path, self.save_interval, self.max_to_keep = path, save_interval, max_to_keep
        self._most_pending = max_pending_async
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "xla-checkpoint")
        self._signal_group: Any = None
        self._group: Any = None
        if dist.is_initialized() and dist.get_world_size(process_group) > 1:
            # The writer's thread and the caller's must not share one.
            members = dist.get_process_group_ranks(process_group)
            backend = dist.get_backend(process_group)
            self._signal_group = dist.new_group(members, backend=backend)
            self._group = process_group or dist.new_group(members, backend=backend)
        self._was_signalled = False
        self._preempted_at: int | None = None
        # A step has one answer, so that it is never the last without having been saved.
        self._last_asked: int | None = None
        self._listens = (
            chkpt_on_preemption and threading.current_thread() is threading.main_thread()
        )
        if self._listens:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._was_signalled = True
        if callable(self._earlier_handler):
            self._earlier_handler(number, frame)

    def reached_preemption(self, step: int) -> bool:
        """Whether any process had SIGTERM by then. All must ask at the same steps."""
        if self._listens and self._preempted_at is None and step != self._last_asked:
            self._last_asked = step
            heard = torch.tensor(int(self._was_signalled))
            if self._signal_group:
                dist.all_reduce(heard, group=self._signal_group)
            self._preempted_at = step if heard else None
        return self._preempted_at is not None and step >= self._preempted_at

    def should_save(self, step: int) -> bool:
        is_last_chance = self.reached_preemption(step) and step == self._preempted_at
        return is_last_chance or step % self.save_interval == 0

    def all_steps(self) -> list[int]:
        """Those with a whole checkpoint, in ascending order."""
        return sorted(self._times())

    def _times(self) -> dict[int, int]:
        self._files.invalidate_cache()
        folders = self._files.ls(self._root, detail=False) if self._files.isdir(self._root) else []
        names = [folder.rstrip("/").rpartition("/")[2] for folder in folders]
        seals = {int(name): f"{self._root}/{name}/{_SEAL}" for name in names if name.isdecimal()}
        found = {step: seal for step, seal in seals.items() if self._files.exists(seal)}
        return {step: int(self._files.cat_file(seal) or 0) for step, seal in found.items()}

    def _url(self, folder: str) -> str:
        return folder if self._is_local else str(self._files.unstrip_protocol(folder))

    def _write(self, step: int, state: dict[str, Any]) -> None:
        """A step that is saved again keeps its old checkpoint until the new one is whole."""
        final = f"{self._root}/{step}"
        draft = f"{final}.partial"
        planner, is_alone = planners.SPMDSavePlanner(), self._group is None
        state_dict_saver.save(
            state,
            checkpoint_id=self._url(draft),
            planner=planner,
            process_group=self._group,
            no_dist=is_alone,
        )
        if is_alone or dist.get_rank(self._group) == 0:
            self._files.write_text(f"{draft}/{_SEAL}", str(time.time_ns()))
            if self._files.exists(final):
                self._files.rm(final, recursive=True)
            self._files.mv(draft, final, recursive=True)
            times = self._times()
            for old in sorted(times, key=times.__getitem__)[: -(self.max_to_keep or 0)]:
                self._files.rm(f"{self._root}/{old}/{_SEAL}")
                self._files.rm(f"{self._root}/{old}", recursive=True)
        if not is_alone:
            dist.barrier(self._group)

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Returns whether it has saved."""
        if not (self.should_save(step) or force):
            return False
        self.join()
        self._write(step, state_dict)
        return True

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Copies the state to the host, and writes it behind the loop. A later call raises if that
        has failed."""
        if not (self.should_save(step) or force):
            return False
        while self._pending and (
            self._pending[0].done() or len(self._pending) >= self._most_pending
        ):
            self._pending.popleft().result()
        state = {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state_dict.items()}
        _C.sync()
        self._pending.append(self._writer.submit(self._write, step, _snapshot(state)))
        return True

    def join(self) -> None:
        """Waits for the saves that are under way."""
        while self._pending:
            self._pending.popleft().result()

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """In place. An optimizer needs `prime_optimizer` before, and `load_state_dict` after."""
        self.join()
        if step not in (steps := self.all_steps()):
            raise FileNotFoundError(
                f"{self.base_path} has no checkpoint of step {step}, only those of {steps}"
            )
        state_dict_loader.load(
            state_dict,
            checkpoint_id=self._url(f"{self._root}/{step}"),
            planner=planners.SPMDLoadPlanner(),
            process_group=self._group,
            no_dist=self._group is None,
        )
