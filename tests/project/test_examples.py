"""The examples work as their users would run them."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.nn.parallel import DistributedDataParallel

import ranks
import scripts
from models import assert_close, compiles, on_cpu, randn

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ([], {"CPU_NUM_DEVICES": 2}),
        (
            scripts.torchrun(
                "--nproc-per-node=2",
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
            ),
            {},
        ),
    ],
    ids=["python", "torchrun"],
)
def test_the_demo_learns(launcher, variables):
    demo = EXAMPLES / "digits.py"
    status, output = scripts.run_fresh(*launcher, demo, LOCKSTEP_FALLBACK="error", **variables)
    assert status == 0
    assert "on 2 rank" in output
    assert float(re.fullmatch(r"held-out accuracy: (.*)%", output.splitlines()[-1])[1]) >= 97


def run_moco(*options):
    return scripts.run(EXAMPLES / "moco.py", *options, CPU_NUM_DEVICES=2, LOCKSTEP_FALLBACK="error")


def accuracy(when, output):
    return float(re.search(rf"accuracy {when}: (.*)%", output)[1])


def test_moco_learns_and_resumes(tmp_path):
    status, first = run_moco("--checkpoint", tmp_path / "moco.pt", "--epochs", 10)
    assert status == 0
    status, second = run_moco("--checkpoint", tmp_path / "moco.pt", "--epochs", 15)
    assert status == 0
    assert "after epoch 10" in second
    assert accuracy("before", second) == accuracy("after", first)
    assert accuracy("after", second) > accuracy("before", first) + 20


def test_moco_reads_a_folder_and_names_what_it_cannot(tmp_path):
    load = example("moco").load_folder
    with pytest.raises(SystemExit, match=f"no images in {tmp_path}"):
        load(tmp_path, 8)
    for name, mode, colour in [
        ("a/1.PNG", "I;16", 128 * 257),
        ("a/2.gif", "L", 128),
        ("b/é.png", "RGBA", (128,) * 4),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (20, 10), colour).save(tmp_path / name)
    (tmp_path / "a" / "notes.txt").write_text("not an image")
    images, labels = load(tmp_path, 8)
    assert (images.shape, images.unique().tolist(), labels.tolist()) == (
        (3, 3, 8, 8),
        [128],
        [0, 0, 1],
    )
    (tmp_path / "b" / "torn.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(SystemExit, match=r"cannot read the image .*torn.jpg"):
        load(tmp_path, 8)


def train_moco(rank, device, compiled):
    """With no sync, and with shuffles that both backends can draw."""
    dist.init_process_group("xla" if device == "xla" else "gloo", init_method="xla://")
    moco = example("moco")
    torch.manual_seed(0)
    net = moco.Moco(moco.make_encoder("small"), 40).to(device)
    torch.randperm = lambda count, device: (torch.arange(count, device=device) * 3 + rank) % count
    model = DistributedDataParallel(net, device_ids=[0] if device == "xla" else None)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    forward = torch.compile(model, backend="openxla") if compiled else model
    for step in range(8):
        if step == 5:
            before = compiles()
        loss = forward(*randn(2, 4, 3, 16, 16, seed=10 * step + rank).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert compiles() == before
    with torch.no_grad():
        return on_cpu((forward.eval()(*randn(2, 4, 3, 16, 16).to(device)), net.state_dict()))


@pytest.mark.parametrize("compiled", [False, True])
def test_moco_matches_gloo_and_stops_compiling(compiled):
    ours = ranks.run(train_moco, 2, "xla", compiled, group=False)
    assert_close(ours, ranks.run(train_moco, 2, "cpu", False, group=False), 5e-4)


TEXT = "Ranks keep step — naïve or not.\nEach adds its share.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_finetune_reads_any_utf8(encoding, line_end, tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert example("finetune").read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_finetune_names_another_encoding(encoding, tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.encode(encoding))
    with pytest.raises(SystemExit, match="text is not UTF-8"):
        example("finetune").read_text(path)


def test_finetune_learns_a_text(tmp_path):
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), **sizes, bos_token_id=1, eos_token_id=1
    )
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT * 20, encoding="utf-8")
    options = "--model", tmp_path / "model", "--output", tmp_path / "tuned", "--lr", 0.01
    status, output = scripts.run(
        EXAMPLES / "finetune.py", tmp_path / "text", *options, CPU_NUM_DEVICES=2
    )
    assert status == 0
    before, after = map(float, re.search(r"text: (\S+) before, (\S+) after", output).groups())
    assert after < before - 2
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_embd == 32


def test_the_sharded_llama_learns_and_gathers_nothing():
    variables = {"CPU_NUM_DEVICES": 4, "LOCKSTEP_FALLBACK": "error"} | scripts.QUICK_COMPILES
    status, output = scripts.run(EXAMPLES / "sharded.py", **variables)
    assert (status, "added all-reduce" in output, "all-gather" in output) == (0, True, False)
    assert float(output.split()[-1]) < 0.2
