"""`python -m torch_xla.preflight`, without the GPU's compiler."""

import re

import pytest
import torch

import scripts
from torch_xla._plugins import described
from torch_xla._preflight import compiler

TRAIN = """
    def train(rank):
        dist.init_process_group("xla", init_method="xla://")
        with torch.device("xla"):
            layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(10**6):
            optimizer.zero_grad()
            model(torch.ones(ROWS, WIDTH).to("xla")).sum().backward()
            optimizer.step()
            torch_xla.sync()
            EXTRA

    if __name__ == "__main__":
        torch_xla.launch(train)
"""


def preflight(tmp_path, *options, source=TRAIN, width=256, rows="4", extra="pass"):
    source = source.replace("WIDTH", str(width)).replace("ROWS", rows).replace("EXTRA", extra)
    script = scripts.write(tmp_path, source)
    words = "--for", " H100", "--compiler", tmp_path / "none", *options, script
    return scripts.run("-m", "torch_xla.preflight", *words)


def test_it_reports_programs_collectives_and_fallbacks(tmp_path):
    status, output = preflight(tmp_path, extra="torch.arange(3).to('xla').nonzero()")
    assert status == 2
    assert "Compiles: unknown. Add --install" in output
    assert re.search(r"Programs: \d+ in all; a step runs 1\n", output)
    assert f"Collectives in a step: 1 all_reduce of {2 * 256 * 256 * 4 / 1e3:.1f} kB\n" in output
    assert re.search(r"aten::nonzero at \S+script\w+.py:\d+, \d+ times", output)


def test_a_model_beyond_the_laptop_and_the_card_is_measured(tmp_path):
    status, output = preflight(tmp_path, "--devices", "64", width=60_000)
    assert status == 1
    peak = float(re.search(r"at least (\S+) GB of the card's 84.9 GB.* DOES NOT FIT", output)[1])
    weights = 2 * 60_000**2 * 4 / 1e9
    # With two moments, and perhaps the gradients and DDP's buckets.
    assert 3 * weights <= peak <= 5.1 * weights


def test_shapes_that_keep_changing_are_named(tmp_path):
    _, output = preflight(tmp_path, "--steps", "9", rows="step + 1")
    assert "and more may come" in output
    assert re.search(r"new because .*f32\[\d,256\], now f32\[\d,256\]", output)


@pytest.mark.parametrize(
    "save",
    ["xm.save(model.state_dict(), PATH)", "torch.save(model.state_dict(), open(PATH, 'wb'))"],
)
def test_no_checkpoint_is_overwritten(tmp_path, save):
    torch.save(torch.ones(2), path := tmp_path / "real.pt")
    _, output = preflight(tmp_path, extra=save.replace("PATH", repr(str(path))))
    assert "after the script " in output
    assert torch.load(path).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [("pass", "Nothing ran on the xla device"), ("raise KeyError('its own')", "its own")],
)
def test_a_script_that_does_not_train(tmp_path, source, message):
    status, output = preflight(tmp_path, source=source)
    assert status == 2
    assert message in output


def test_a_compiler_that_crashes_is_reported_and_started_again(tmp_path):
    (plugin := tmp_path / "jax_plugins/xla_cuda13/xla_cuda_plugin.so").parent.mkdir(parents=True)
    plugin.write_text("no library")
    with compiler.for_card(described.CARDS["h100"], tmp_path) as gpu:
        for _ in range(2):
            with pytest.raises(compiler.CompileError, match="cannot load the PJRT plugin"):
                gpu.compile("// devices: 0")


def test_a_sharded_script_holds_its_share(tmp_path):
    source = """
        import torch_xla.distributed.spmd as xs

        xr.use_spmd()
        mesh = xs.get_1d_mesh("a")
        with torch.device("xla"):
            layer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        xs.mark_sharding(layer.weight, mesh, ("a", None))
        optimizer = torch.optim.SGD(layer.parameters())
        while True:
            layer(torch.ones(ROWS, WIDTH).to("xla")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
    """
    _, output = preflight(tmp_path, "--devices=16", source=source, width=100_000)
    assert f"Peak device memory: at least {4 * 100_000**2 / 16 / 1e9:.1f} GB" in output
    assert "Collectives in a step: unknown" in output
