"""Other builds of the same programs: plain StableHLO, as an accelerator gets, and other kernels."""

import json
from pathlib import Path

import pytest

import scripts

HERE = Path(__file__).parent
PLAIN = {"LOCKSTEP_HOST_KERNELS": 0}


def run_tests(*names, **variables):
    files = (HERE / f"test_{name}.py" for name in names)
    with scripts.Script(
        "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files, **variables
    ) as run:
        assert run.finish(1200) == 0


def assert_no_host_call(folder):
    programs = list(folder.iterdir())
    assert programs
    assert not [path for path in programs if "custom_call" in path.read_text()]


@pytest.mark.timeout(1300)
def test_the_op_suite_without_kernels(tmp_path):
    run_tests("kernels", "opinfo", "training", "precision", LOCKSTEP_DUMP_DIR=tmp_path, **PLAIN)
    assert_no_host_call(tmp_path)


@pytest.mark.timeout(700)
@pytest.mark.parametrize("workload", ["mlp", "gpt", "resnet", "moco"])
def test_a_workload_without_kernels(tmp_path, workload):
    results = []
    for engine in ("eager", "xla"):
        options = "--workload", workload, "--engine", engine, "--steps=1"
        script = HERE.parent / "benchmarks/step_time.py"
        with scripts.Script(script, *options, LOCKSTEP_DUMP_DIR=tmp_path, **PLAIN) as run:
            assert run.finish(600) == 0
            results.append(json.loads(run.output.splitlines()[-1]))
    eager, ours = results
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-3)
    assert (ours["fallbacks"], ours["compiles_after_warmup"]) == ([], 0)
    assert_no_host_call(tmp_path)


@pytest.mark.parametrize(
    "variables",
    [{"ATEN_CPU_CAPABILITY": "default"}, {"ATEN_CPU_CAPABILITY": "avx2", "PJRT_NPROC": 3}],
)
def test_other_builds_of_the_kernels(variables):
    run_tests("kernels", **variables)
