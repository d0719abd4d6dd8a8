"""The device as PyTorch's accelerator, and `torch.xla` in the place of `torch.cuda`."""

import pytest
import torch
import torch.distributed as dist
import torchvision
from accelerate.utils.memory import should_reduce_batch_size
from lightning.pytorch.utilities.memory import is_oom_error
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.utils.rnn import pack_sequence

import ranks
import scripts
import torch_xla
from models import assert_as_eager, assert_close, mlp, randn, seeded
from torch_xla.distributed.parallel_loader import MpDeviceLoader


def test_it_is_the_accelerator_only_once_it_is_chosen(tmp_path):
    source = """
        say(torch.accelerator.is_available())
        torch.ones(1, device="xla")
        say(torch.accelerator.current_accelerator(check_available=True))
    """
    assert scripts.run(scripts.write(tmp_path, source), PJRT_DEVICE="") == (0, "False\nxla\n")


def test_memory_is_counted():
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.xla.memory_allocated()
    x = torch.ones(1 << 20).to("xla") * 2
    torch.accelerator.synchronize()
    assert torch.accelerator.memory_allocated() - before == pytest.approx(x.nbytes, rel=0.01)
    del x
    assert (
        torch.xla.memory_allocated()
        <= before
        < before + (4 << 20)
        <= torch.xla.max_memory_allocated()
    )
    free, total = torch.xla.mem_get_info()
    assert 0 < free < total == torch.xla.get_device_properties().total_memory


def test_timed_events_enclose_the_work():
    start, end = (torch.xla.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = torch.ones(300, 300, device="xla")
    y = x @ x
    end.record()
    end.synchronize()
    with torch_xla.explain(quiet=True) as report:
        assert y[0, 0].item() == 300
    assert (end.query(), start.elapsed_time(end) > 0, report.cuts) == (True, True, [])


def test_seeding_as_for_cuda():
    torch.xla.manual_seed_all(7)
    state, first = torch.xla.get_rng_state_all(), torch.rand(4, device="xla")
    torch.xla.set_rng_state_all(state)
    assert_close(torch.rand(4, device="xla"), first, 0)
    torch.manual_seed(7)
    assert_close(torch.rand(4, device="xla"), first, 0)


@pytest.mark.filterwarnings("error")
def test_memory_can_be_pinned():
    x = randn(6, 2)
    (batch,) = torch.utils.data.DataLoader(x, 6, pin_memory=True)
    pinned = [batch, x.pin_memory(), torch.empty(6, 2, pin_memory=True).copy_(x)]
    assert ([each.is_pinned() for each in pinned], x.is_pinned()) == ([True] * 3, False)
    assert_close([each.to("xla", non_blocking=True) for each in pinned], [x] * 3, 0)
    if not torch.cuda.is_available():
        with pytest.raises((RuntimeError, AssertionError), match=r"NVIDIA|CUDA"):
            x.cuda()


def test_libraries_know_the_error_for_lack_of_memory():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.ones(2**50, device="xla")
    assert should_reduce_batch_size(caught.value)
    assert is_oom_error(caught.value)


def test_type_strings_and_classes():
    x = torch.ones(2, device="xla", dtype=torch.float64)
    made = [
        randn(2).type(x.type()),
        randn(2).type(torch.xla.DoubleTensor),
        torch.xla.DoubleTensor(2),
    ]
    assert all(isinstance(each, torch.xla.DoubleTensor) for each in [*made, x.cpu().xla()])
    assert not isinstance(x.type("torch.DoubleTensor"), torch.xla.DoubleTensor)
    assert_close(made[0], randn(2).double(), 0)


def test_a_packed_sequence_passes_the_loader():
    packed, layer = pack_sequence([randn(3, 2), randn(2, 2)]), seeded(nn.GRU(2, 3))
    expected = layer(packed)[1]
    (batch,) = MpDeviceLoader([{"words": packed}], "xla")
    assert_close(layer.to("xla")(batch["words"])[1], expected)


@pytest.mark.filterwarnings("ignore::torch_xla.PerformanceWarning")
def test_torchvisions_ops_under_autocast():
    def pool(device):
        image = randn(1, 2, 8, 8).bfloat16().to(device).requires_grad_()
        boxes = torch.tensor([[0, 1.0, 1, 5, 6], [0, 1, 1, 5, 5]], device=device)
        with torch.autocast(device, torch.bfloat16):
            pooled = torchvision.ops.roi_align(image, boxes, 2)
            kept = torchvision.ops.nms(boxes[:, 1:], pooled.sum((1, 2, 3)), 0.5)
        return pooled, kept, torch.autograd.grad(pooled.sum(), image)

    assert_as_eager(pool)


def train_sharded(rank, offloads):
    dist.init_process_group(device_id=torch.device("xla", rank), init_method="xla://")
    assert dist.get_backend() == "xla"
    dist.new_group([0])
    options = {"offload_policy": CPUOffloadPolicy()} if offloads else {}
    model = fully_shard(mlp().to("xla"), **options)
    assert {each.device.type for each in model.parameters()} == {"cpu" if offloads else "xla"}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimizer.zero_grad()
        model(randn(8, 6, seed=2 * step + rank)).square().mean().backward()
        optimizer.step()
    return [each.to_local().detach().cpu() for each in model.parameters()]


@pytest.mark.timeout(100)
@pytest.mark.parametrize("offloads", [False, True])
def test_fully_shard_needs_no_mesh(offloads):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimizer.zero_grad()
        batch = torch.cat([randn(8, 6, seed=2 * step + rank) for rank in range(2)])
        model(batch).square().mean().backward()
        optimizer.step()
    shards = zip(*ranks.run(train_sharded, 2, offloads, group=False), strict=True)
    assert_close([torch.cat(each) for each in shards], list(model.parameters()))
