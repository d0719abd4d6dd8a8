"""Released frameworks, unpatched, train on two ranks and get the weights of CPU eager training on
the joined batches. The programs are in frameworks/."""

from pathlib import Path

import pytest

import scripts

PROGRAMS = Path(__file__).parent / "frameworks"
ACCELERATE = "-m", "accelerate.commands.launch", "--tpu", "--main_training_function", "main"


@pytest.mark.parametrize(
    "command",
    [
        (*ACCELERATE, PROGRAMS / "with_accelerate.py"),
        (PROGRAMS / "with_accelerate.py",),
        (PROGRAMS / "with_transformers.py",),
        (PROGRAMS / "with_lightning.py", "trainer"),
        (PROGRAMS / "with_lightning.py", "fabric"),
        (PROGRAMS / "with_ignite.py",),
    ],
    ids=["accelerate launch", "notebook_launcher", "transformers", "Trainer", "Fabric", "ignite"],
)
def test_two_ranks(command, tmp_path):
    variables = {"CPU_NUM_DEVICES": 2, "HF_HUB_OFFLINE": 1}
    status, output = scripts.run(*command, FOLDER=tmp_path, HF_HOME=tmp_path, **variables)
    assert (status, output.count("rank passed")) == (0, 2)


def test_generate_gives_eager_tokens_and_stops_compiling():
    status, output = scripts.run(PROGRAMS / "generating.py")
    assert (status, output.count("passed")) == (0, 1)


def test_lightning_trains_in_bfloat16_when_asked():
    status, output = scripts.run(PROGRAMS / "lightning_in_bfloat16.py")
    assert (status, output.count("passed")) == (0, 1)
