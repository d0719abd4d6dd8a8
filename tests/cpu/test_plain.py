"""Other builds of the same programs: compiled, plain as an accelerator's, or with other kernels."""

import json
import re
from pathlib import Path

import pytest

import scripts

TESTS = Path(__file__).parents[1]
PLAIN = {"LOCKSTEP_HOST_KERNELS": 0}
OF_ROUNDING = "cpu/test_kernels.py", "ops/test_precision.py ops/test_extremes.py"
PYTEST = "-m", "pytest", "-qx", "-p", "no:cacheprovider"

pytestmark = [pytest.mark.long, pytest.mark.timeout(1000)]


def assert_no_host_call(folder):
    programs = list(folder.iterdir())
    assert programs
    assert not [path for path in programs if "custom_call" in path.read_text()]


@pytest.mark.parametrize(
    "files",
    [
        "ops/test_opinfo.py",
        "ops/test_training.py ops/test_long_tail.py",
        "ops/test_attention.py ops/test_loops.py ops/test_speech_and_bags.py",
        "ops/test_sparse_gradients.py ops/test_indexing.py",
        *OF_ROUNDING,
    ],
)
def test_the_op_suite_without_kernels(tmp_path, files):
    paths = (TESTS / name for name in files.split())
    variables = PLAIN | ({} if files in OF_ROUNDING else scripts.QUICK_COMPILES)
    assert (
        scripts.run(*PYTEST, *paths, seconds=900, LOCKSTEP_DUMP_DIR=tmp_path, **variables)[0] == 0
    )
    assert_no_host_call(tmp_path)


def assert_passes_compiled(files, **variables):
    words = [re.sub("^(--ignore=)?", rf"\1{TESTS}/", word) for word in files.split()]
    assert scripts.run(*PYTEST, *words, seconds=900, LOCKSTEP_COMPILE="always", **variables)[0] == 0


@pytest.mark.parametrize(
    "files",
    [
        "ops/test_opinfo.py",
        "cpu/test_kernels.py ops --ignore=ops/test_opinfo.py",
        "collectives/test_ddp.py",
    ],
)
def test_arithmetic_in_the_compiled_tier(files):
    assert_passes_compiled(files)


@pytest.mark.parametrize(
    "files",
    [
        "runtime/test_programs.py runtime/test_errors.py tensor",
        "collectives/test_collective_table.py",
    ],
)
def test_bookkeeping_in_the_compiled_tier(files):
    assert_passes_compiled(files, **scripts.QUICK_COMPILES)


@pytest.mark.parametrize("workload", ["mlp", "gpt", "resnet", "moco"])
def test_a_workload_without_kernels(tmp_path, workload):
    results = []
    for engine in ("eager", "xla"):
        options = "--workload", workload, "--engine", engine, "--steps=1", "--unpinned"
        script = TESTS.parent / "benchmarks/step_time.py"
        status, output = scripts.run(
            script, *options, seconds=450, LOCKSTEP_DUMP_DIR=tmp_path, **PLAIN
        )
        assert status == 0
        results.append(json.loads(output.splitlines()[-1]))
    eager, ours = results
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-3)
    assert (ours["fallbacks"], ours["compiles_after_warmup"]) == ([], 0)
    assert_no_host_call(tmp_path)


@pytest.mark.parametrize(
    "variables",
    [{"ATEN_CPU_CAPABILITY": "default"}, {"ATEN_CPU_CAPABILITY": "avx2", "PJRT_NPROC": 3}],
)
def test_other_builds_of_the_kernels(variables):
    graphs = "cpu/test_tiers.py::test_random_graphs_give_eagers_results"
    chains = "cpu/test_evaluator.py::test_long_formulas_give_eagers_bits_in_any_layout"
    tests = TESTS / "cpu/test_kernels.py", TESTS / graphs, TESTS / chains
    with scripts.Script(*PYTEST, *tests, **variables) as run:
        assert run.finish(900) == 0
