"""Moving, copying, saving and printing modules and tensors."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import ranks
import scripts
from models import assert_as_eager, assert_close, mlp, randn, seeded


def tied():
    model = seeded(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)))
    model[1].weight = model[0].weight
    return model


def test_moves_keep_ties_and_an_earlier_optimizer():
    def train(device):
        model = tied()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for place in (device, "cpu", device):
            model.to(place)
            assert model[0].weight is model[1].weight is optimizer.param_groups[0]["params"][0]
            tokens = torch.tensor([1, 4, 4, 2], device=place)
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
        return model.state_dict()

    assert_as_eager(train)


def through_a_file(data, **options):
    torch.save(data, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def assorted():
    base = randn(4, 6)
    return [base, base.T[1:], base.bfloat16(), base > 0, torch.arange(3), base.cfloat(), base[:0]]


@pytest.mark.parametrize("location", ["xla", "xla:0", torch.device("xla", 0), {"cpu": "xla:0"}])
def test_a_cpu_checkpoint_loads_onto_the_device(location):
    loaded = through_a_file(assorted(), map_location=location)
    assert all(each.is_xla for each in loaded)
    assert_close(loaded, assorted(), 0)
    loaded[0].zero_()
    assert not loaded[1].any()


@pytest.mark.parametrize(
    "duplicate", [through_a_file, copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))]
)
def test_copies_stay_on_the_device_and_apart(duplicate):
    originals = [each.to("xla") for each in assorted()]
    copies = duplicate(originals)
    originals[0].add_(1)
    assert all(each.is_xla for each in copies)
    assert_close(copies, assorted(), 0)


def test_a_checkpoint_opens_without_lockstep(tmp_path):
    model = mlp().to("xla")
    model[0].bias.data.fill_(7)
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    source = f"import torch; print(torch.load('{path}', map_location='cpu')['0.bias'].mean())"
    assert scripts.run_fresh("-c", source) == (0, "tensor(7.)\n")


def test_safetensors(tmp_path):
    safetensors.torch.save_model(tied().to("xla"), path := tmp_path / "model.safetensors")
    loaded = seeded(tied(), 1).to("xla")
    safetensors.torch.load_model(loaded, path)
    assert_close(loaded.state_dict(), tied().state_dict(), 0)


def test_printing():
    assert repr(torch.arange(2.0, device="xla") + 1) == "tensor([1., 2.], device='xla:0')"
    assert f"{torch.tensor(0.5, device='xla'):.2f}" == "0.50"


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers(kind):
    def run(device):
        layer = seeded(kind(3, 4, bidirectional=True)).to(device)
        outputs = layer(randn(3, 2, 3).to(device))
        outputs[0].square().sum().backward()
        return outputs, [parameter.grad for parameter in layer.parameters()]

    assert_as_eager(run)


@pytest.mark.usefixtures("no_fallback")
def test_attention_with_a_mask_and_grouped_heads():
    def run(device):
        q, k, v = (
            randn(2, heads, 5, 4, seed=i).to(device).requires_grad_()
            for i, heads in enumerate([4, 2, 2])
        )
        mask = (randn(5, 5) > -0.5).to(device)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return mixed, torch.autograd.grad(mixed.square().sum(), (q, k, v))

    assert_as_eager(run)


def synchronised(rank):
    def net():
        return seeded(
            nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3, momentum=None))
        )

    batches = [randn(2 + each, 2, 4, 4, seed=each) + each for each in range(2)]
    ours, joined = nn.SyncBatchNorm.convert_sync_batchnorm(net()).to("xla"), net()
    ours(batches[rank].to("xla")).pow(3).sum().backward()
    joined(torch.cat(batches)).pow(3).sum().backward()
    dist.all_reduce(ours[0].weight.grad)
    assert_close(
        (ours.state_dict(), ours[0].weight.grad), (joined.state_dict(), joined[0].weight.grad), 1e-4
    )


def test_sync_batch_norm_gives_the_joined_batch_its_statistics():
    ranks.run(synchronised, 2)


def test_an_impossible_allocation_spares_earlier_tensors():
    pending = torch.ones(3, device="xla") * 2
    for allocate in (
        lambda: torch.zeros(1 << 45, device="xla"),
        lambda: pending.expand(1 << 44, 3) + 1,
    ):
        with pytest.raises(torch.OutOfMemoryError, match="bytes"):
            allocate()
    assert pending.tolist() == [2] * 3


def test_accumulation_without_sync_holds_bounded_memory(tmp_path):
    source = """
        data = torch.zeros(4096, 1024)

        def accumulate(passes):
            weight = torch.ones(1024, 2, device="xla", requires_grad=True)
            for _ in range(passes):
                ((data + 1).to("xla") @ weight).mean().backward()
            assert weight.grad.min().item() == passes / 2
            return xm.get_memory_info()["peak_bytes_used"] >> 20

        say(-accumulate(8) + accumulate(64))
    """
    status, output = scripts.run(scripts.write(tmp_path, source))
    assert status == 0
    assert int(output) < 512  # Keeping every upload would add 896 MB.
