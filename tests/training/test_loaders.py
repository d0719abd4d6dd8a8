"""The device loaders."""

import gc
import itertools
import multiprocessing
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import scripts
import torch_xla
import torch_xla.core.xla_model as xm
from models import assert_close, compiles
from torch_xla.debug import metrics
from torch_xla.distributed.parallel_loader import Buckets, MpDeviceLoader, ParallelLoader


def test_a_batch_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        moved = xm.send_cpu_data_to_device({"x": [torch.ones(2)]}, torch_xla.device())
        alive = weakref.ref(moved["x"][0])
        del moved
        assert alive() is None
    finally:
        gc.enable()


def test_the_device_loader_uploads_nested_batches_and_syncs_between_them():
    batches = [{"x": (torch.full((2,), step), "name")} for step in range(3)]
    loader, seen = MpDeviceLoader(batches, torch_xla.device()), []
    for _ in range(2):
        for batch in loader:
            assert (batch["x"][0].is_xla, batch["x"][1]) == (True, "name")
            xm.add_step_closure(lambda x: seen.append(x.sum().item()), batch["x"][:1])
    assert (seen, len(loader)) == ([0, 2, 4] * 2, 3)


def test_a_dataset_error_reaches_the_loop():
    with pytest.raises(ZeroDivisionError):
        list(MpDeviceLoader((1 / step for step in (1, 0)), "xla"))


class Counting:
    fetched = 0

    def __iter__(self):
        for self.fetched in itertools.count(1):
            yield torch.tensor(self.fetched)


def test_it_runs_ahead_but_only_so_far():
    source = Counting()
    batches = iter(MpDeviceLoader(source, "xla", loader_prefetch_size=4))
    assert next(batches).item() == 1
    assert scripts.wait_until(lambda: source.fetched == 5)
    assert not scripts.wait_until(lambda: source.fetched > 5, 0.2)
    assert [next(batches).item() for _ in range(9)] == list(range(2, 11))


def test_a_loader_that_can_be_checkpointed_is_never_ahead():
    source = Counting()
    source.state_dict = lambda: source.fetched
    batches = iter(MpDeviceLoader(source, "xla"))
    next(batches)
    assert not scripts.wait_until(lambda: source.state_dict() > 1, 0.2)


def test_early_exits_leak_no_thread_or_worker():
    loader = MpDeviceLoader(DataLoader(range(500), num_workers=1), "xla")
    threads = threading.active_count()
    for _ in range(10):
        for step, _ in enumerate(loader):
            if step == 2:
                break
    assert scripts.wait_until(lambda: threading.active_count() <= threads, 10)
    assert not multiprocessing.active_children()


def test_batches_per_execution():
    loader = ParallelLoader([torch.ones(1)] * 5, ["xla:0"], batches_per_execution=2)
    batches = loader.per_device_loader("xla:0")
    metrics.clear_counters()
    assert [metrics.counter_value("MarkStep") for _ in batches] == [1, 1, 2, 2, 3]
    assert (metrics.counter_value("MarkStep"), len(batches)) == (4, 5)


def test_a_stuck_loader_does_not_hang_the_exit(tmp_path):
    source = """
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        batches = iter(MpDeviceLoader((time.sleep(wait) for wait in (0, 600)), "xla"))
        next(batches)
    """
    assert scripts.run_fresh(scripts.write(tmp_path, source)) == (0, "")


def test_buckets_make_ragged_batches_a_few_programs_with_the_same_losses():
    def loss(batch):
        scores = table.to(batch["ids"].device)[batch["ids"]]
        return torch.nn.functional.cross_entropy(scores.transpose(1, 2), batch["labels"])

    table = torch.randn(9, 9)
    rows = [torch.arange(3 * length).reshape(3, -1) % 9 for length in range(1, 41)]
    batches = [{"ids": ids, "labels": ids.flip(0), "name": "kept"} for ids in rows]
    buckets = Buckets([16, 8], {"ids": 0, "labels": -100})
    torch_xla.sync()
    lengths, before = [], compiles()
    for padded, batch in zip(MpDeviceLoader(batches, "xla", buckets=buckets), batches, strict=True):
        assert_close(loss(padded), loss(batch))
        assert padded["name"] == "kept"
        lengths.append(padded["ids"].size(1))
    assert lengths == [8] * 8 + [16] * 8 + [32] * 16 + [48] * 8
    assert compiles() - before == 4


def test_buckets_pad_tuples_and_bare_tensors_on_either_side():
    x = torch.tensor([[1, 2, 3]])
    padded, same = Buckets([4], {0: 9}, side="left")((x, x))
    assert (padded.tolist(), same is x) == ([[9, 1, 2, 3]], True)
    assert Buckets([2], 0, dim=0)(x).tolist() == [[1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": []}, "positive integers"),
        ({"side": "both"}, "'both'"),
        ({"fill": {"mask": 0}}, r"names 'mask', but the batch has only \['ids'\]"),
        ({"dim": 2}, r"entry 'ids' has sizes \[2, 3\], and no dim 2"),
    ],
)
def test_buckets_name_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        Buckets(**{"lengths": [4], "fill": {"ids": 0}} | options)({"ids": torch.ones(2, 3)})
