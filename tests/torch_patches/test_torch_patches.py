"""Each patch to PyTorch is still needed, and changes nothing for a program that stays on the CPU.

What the patches achieve is tested with the features that rely on them.
"""

import json
import pkgutil
import re
from pathlib import Path

import pytest

import scripts
from torch_xla import _torch_patches

PATCHES = {module.name for module in pkgutil.iter_modules(_torch_patches.__path__)}

# Each prints whether PyTorch, without torch_xla, has the gap that the patch fills.
GAPS = """
import inspect, json, torch, torchvision, torch.distributed.distributed_c10d as c10d
from torch._subclasses import fake_tensor
from torch.nn.attention import flex_attention
from torch.utils import _foreach_utils as lists, checkpoint
print(json.dumps({
    "accelerator": "xla" not in str(torch.accelerator.current_accelerator()),
    "autocast": "AutocastXLA" not in torch._C._dispatch_dump("torchvision::nms"),
    "backward": "_engine_run_backward(" in inspect.getsource(torch.autograd.backward),
    "batch_norm": "xla" not in inspect.getsource(torch.nn.SyncBatchNorm.forward),
    "checkpoint": "barrier" not in inspect.getsource(checkpoint),
    "chunked_loss": torch.nn.LinearCrossEntropyOptions._resolve_auto_acc_dtype(
        torch.bfloat16, torch.device("xla")) is None,
    "flex_attention": "xla" not in inspect.getsource(flex_attention._validate_device),
    "generator": not hasattr(torch, "xla") and "xla" not in inspect.getsource(torch.random),
    "groups": "_new_process_group_helper(" in inspect.getsource(c10d._new_group_with_tag),
    "loops": "XLA" not in str(torch.ops.higher_order.while_loop.py_kernels),
    "optimizers": "xla" not in lists._get_fused_kernels_supported_devices()
        + lists._get_foreach_kernels_supported_devices(),
    "profiler": "_disable_profiler()" in inspect.getsource(torch.autograd.profiler.profile),
    "serialization": "xla" not in inspect.getsource(torch.serialization),
    "sharding": "xla" in torch.distributed.DeviceMesh.__init__.__code__.co_consts,
    "sparse_gradients": "not p.grad.is_sparse" in inspect.getsource(torch.optim.SparseAdam),
    "tensor_types": not hasattr(torch.Tensor, "xla"),
    "tracing": not fake_tensor._is_indexed_device_type("xla"),
}))
"""

CPU_PROGRAM = """
import os, sys, torch
if sys.argv[1:]:
    import torch_xla
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.SyncBatchNorm(4))
optimizer = torch.optim.AdamW(model.parameters())
def step():
    with torch.autocast("cpu"):
        model(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()
    print(model[0].weight.tolist(), torch.rand(1).item(), flush=True)
step()
if not os.fork():
    step()
    os._exit(0)
has_started = "xla_cpu" in open("/proc/self/maps").read()
print(os.wait()[1], torch.accelerator.current_accelerator(), has_started)
"""


@pytest.fixture(scope="module")
def gaps():
    status, output = scripts.run_fresh("-c", GAPS)
    assert status == 0
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("patch", sorted(PATCHES - {"after_import", "device_module"}))
def test_the_patch_is_still_needed(patch, gaps):
    assert gaps[patch]


def test_importing_changes_nothing_on_the_cpu_not_even_after_a_fork():
    with (
        scripts.Script("-c", CPU_PROGRAM) as plain,
        scripts.Script("-c", CPU_PROGRAM, 1, PJRT_DEVICE="") as patched,
    ):
        assert (plain.finish(), patched.finish()) == (0, 0)
        assert patched.output == plain.output
        assert plain.output.splitlines()[-1].startswith("0 ")


def test_the_manual_says_what_each_changes():
    page = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \|", page.partition("## What importing changes")[2], re.M)
    assert listed == sorted(PATCHES - {"after_import", "device_module"})
