"""Training steps, and the programs that an H100 would get for them."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ranks
import scripts
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla import _plugins
from torch_xla._plugins import described
from torch_xla._preflight import recording

H100 = described.CARDS["h100"]


def recorded(function, *args, devices=1):
    """What `function(*args)` does on the first of so many pretended GPUs."""
    return ranks.in_process(_record, function, args, devices=devices, **scripts.QUICK_COMPILES)


def _record(function, args):
    _plugins.pretend(described.Pretended(H100))
    with recording.into(recording.Recording()) as found:
        torch_xla.launch(lambda _: function(*args))
    return found


def last_step(found):
    """The StableHLO of each of its runs."""
    step = found.steps_with_work()[-1]
    return [x.stablehlo for x in found.programs.values() for each in x.steps if each == step]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.heads, self.dropout = width // 64, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def gpt(depth=2, width=128, dropout=0.0):
    blocks = (Block(width, dropout) for _ in range(depth))
    model = nn.Sequential(
        nn.Embedding(512, width), *blocks, nn.Linear(width, 512), nn.Flatten(0, 1)
    )
    return model, torch.randint(512, (2, 1024)), torch.randint(512, (2048,))


def convnet():
    def unit(a, b, **options):
        convolution = nn.Conv2d(a, b, 3, padding=1, bias=False, **options)
        return nn.Sequential(convolution, nn.BatchNorm2d(b), nn.ReLU())

    model = nn.Sequential(
        unit(3, 32, stride=2), nn.MaxPool2d(3, 2, 1), unit(32, 64), unit(64, 64, stride=2),
        unit(64, 64, groups=64), unit(64, 64, groups=4), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(64, 16),
    )  # fmt: skip
    return model, torch.randn(8, 3, 64, 64), torch.randint(16, (8,))


def recurrent(kind, length):
    class Last(kind):
        def forward(self, x):
            return super().forward(x)[0][-1]

    return Last(64, 64), torch.randn(length, 8, 64), torch.randint(64, (8,))


def as_it_is(model):
    return model


def in_ddp(model):
    dist.init_process_group("xla", init_method="xla://")
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.25)


def in_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("xla", init_method="xla://")
    for block in model[1:-2]:
        fully_shard(block)
    return fully_shard(model)


def train(problem, autocast=None, wrap=as_it_is):
    model, x, target = (each.to("xla") for each in problem())
    model = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("xla", autocast, enabled=autocast is not None):
            loss = F.cross_entropy(model(x), target)
        loss.backward()
        xm.optimizer_step(optimizer) if wrap is as_it_is else optimizer.step()
        torch_xla.sync()


def attention(length, dtype=torch.bfloat16, key_heads=12, mask=None, dropout=0.0):
    q, k, v, slope = (
        torch.empty(8, heads, length, 64, dtype=dtype).to("xla").requires_grad_()
        for heads in (12, key_heads, key_heads, 12)
    )
    given = torch.ones(mask, dtype=torch.bool).to("xla") if mask else None
    mixed = F.scaled_dot_product_attention(q, k, v, given, dropout, not mask, enable_gqa=True)
    mixed.backward(slope)
    torch_xla.sync()
