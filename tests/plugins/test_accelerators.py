"""The accelerator path, on a plugin that wraps the CPU's."""

import json
import re
from pathlib import Path

import pytest

import scripts

TRAIN = """
    def main(index):
        dist.init_process_group("xla", init_method="xla://")
        x = torch.full((3,), xr.global_ordinal() + 1.0, device=torch_xla.device())
        dist.all_reduce(x)
        say("sum", x.tolist(), xr.device_type(), torch_xla.device(), xr.world_size())

    if __name__ == "__main__":
        torch_xla.launch(main)
"""


def run(tmp_path, source, variables, *launcher, **more):
    return scripts.run_fresh(*launcher, scripts.write(tmp_path, source), **variables | more)


def assert_trained(output, index_of):
    assert output.count("sum [3.0, 3.0, 3.0] CUDA xla:0 2") == 2
    for rank in range(2):
        assert (
            f"client: exchange=01 right memory_fraction=0.9 node_id={rank} num_nodes=2 "
            f"preallocate=true visible_devices=[{index_of(rank)}]\n"
        ) in output


@pytest.mark.parametrize("launcher", [(), scripts.torchrun("--standalone", "--nproc-per-node=2")])
def test_an_accelerator_that_is_present_gets_a_process_for_each_device(
    tmp_path, accelerator, launcher
):
    status, output = run(tmp_path, TRAIN, accelerator, *launcher, PJRT_DEVICE="")
    assert status == 0
    assert_trained(output, index_of=lambda rank: rank)


def test_the_clients_of_two_hosts_meet_in_the_jobs_store(tmp_path, accelerator):
    script = scripts.write(tmp_path, TRAIN)
    options = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={scripts.free_port()}"
    with (
        scripts.Script(*scripts.torchrun(*options, "--node-rank=0"), script, **accelerator) as one,
        scripts.Script(*scripts.torchrun(*options, "--node-rank=1"), script, **accelerator) as two,
    ):
        assert (one.finish(), two.finish()) == (0, 0)
        assert_trained(one.output + two.output, index_of=lambda rank: 0)


@pytest.mark.parametrize("is_in_a_file", [False, True])
def test_a_gpus_plugin_alone_is_told_to_divide_exactly(tmp_path, accelerator, is_in_a_file):
    own = "--xla_cpu_enable_fast_math=false"
    (file := tmp_path / "flags").write_text(own + "\n")
    given, log = str(file) if is_in_a_file else own, tmp_path / "log"
    source = "torch.ones(1).to('xla'); say('left', os.environ['XLA_FLAGS'])"
    status, output = run(tmp_path, source, accelerator, XLA_FLAGS=given, WRAPPER_LOG=log)
    assert status == 0
    assert f"flags --xla_backend_extra_options=-nvptx-prec-divf32=2 {own}\n" in log.read_text()
    assert f"left {given}\n" in output


def test_a_gpus_plugin_need_not_have_the_tuner_that_is_turned_off(tmp_path, accelerator):
    source, log = "say((torch.arange(3.0).to('xla') / 2).tolist())", tmp_path / "log"
    variables = {
        "WRAPPER_NAME": "cuda",
        "WRAPPER_UNKNOWN_OPTION": "xla_gpu_experimental_enable_fusion_autotuner",
        "WRAPPER_LOG": log,
    }
    status, output = run(tmp_path, source, accelerator, **variables)
    assert (status, output.splitlines()[-1]) == (0, "[0.0, 0.5, 1.0]")
    assert "refused" in log.read_text()


def test_counting_is_cold_and_what_is_missing_is_named(tmp_path, accelerator):
    source = """
        from torch_xla import _plugins
        def attempt(**variables):
            before = dict(os.environ)
            os.environ.update(variables)
            _plugins.cuda._installed_count.cache_clear()
            _plugins._best_present.cache_clear()
            try:
                say(*torch_xla.real_devices(), xr.global_device_count())
            except RuntimeError as error:
                say(error)
            os.environ.clear()
            os.environ.update(before)
        attempt(WRAPPER_DEVICES="4")
        attempt(WRAPPER_DEVICES="4", CUDA_VISIBLE_DEVICES="3,1,7,0")
        attempt(CUDA_VISIBLE_DEVICES="")
        attempt(WRAPPER_DEVICES="")
        attempt(WRAPPER_DEVICES="", PJRT_DEVICE="")
        attempt(PJRT_DEVICE="TPU")
        attempt(PJRT_DEVICE="NEURON")
        _plugins.cuda.find_library = lambda: None
        attempt()
        say(torch_xla._XLAC._xla_runtime_is_initialized())
    """
    status, output = run(tmp_path, source, accelerator)
    assert status == 0
    expected = [
        "^CUDA:0 CUDA:1 CUDA:2 CUDA:3 4$",
        "^CUDA:0 CUDA:1 2$",
        "no GPU is visible",
        "no NVIDIA driver",
        "^CPU:0 1$",
        "pip install libtpu",
        "NEURON.*PJRT_LIBRARY_PATH",
        r"pip install 'jax-cuda1\d-plugin\[with-cuda\]'",
        "^False$",
    ]
    for pattern, line in zip(expected, output.splitlines(), strict=True):
        assert re.search(pattern, line)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("old_api", "has API version 0.40, but"), ("old_stablehlo", "reads StableHLO up to 0.19")],
)
def test_an_old_plugin_is_refused(tmp_path, accelerator, fault, message):
    status, output = run(tmp_path, "torch.ones(1).to('xla')", accelerator, WRAPPER_FAULT=fault)
    assert status == 1
    assert message in output.splitlines()[-1]


def test_any_plugin_runs_with_given_options_and_survives_its_failures(tmp_path, accelerator):
    source = """
        kept = torch.arange(6.0).view(2, 3).to("xla")
        for fault, function in [("compile", torch.sin), ("memory", torch.cos)]:
            os.environ["WRAPPER_FAULT"] = fault
            try:
                function(kept).cpu()
            except RuntimeError as error:
                say(type(error).__name__, error)
        del os.environ["WRAPPER_FAULT"]
        say((kept.T + 1).tolist(), xr.device_type(), xm.get_memory_info()["bytes_limit"])
        try:
            torch.ones(1 << 29, device="xla").cpu()
        except torch.OutOfMemoryError:
            say("beyond the limit", kept.sum().item())
    """
    status, output = run(
        tmp_path,
        source,
        accelerator,
        PJRT_DEVICE="OTHER",
        PJRT_LIBRARY_PATH=accelerator["WRAPPER_PATH"],
        LOCKSTEP_CLIENT_OPTIONS=json.dumps({"a": True, "b": 2, "c": 0.5, "d": "e", "f": [3, 4]}),
    )
    assert status == 0
    assert "client: a=true b=2 c=0.5 d=e f=[3][4]\n" in output
    assert re.search("RuntimeError program_1 .* the compiler is out of order", output)
    assert re.search("OutOfMemoryError .* program_2 .* no memory is left", output)
    assert f"[[1.0, 4.0], [2.0, 5.0], [3.0, 6.0]] OTHER {1 << 30}\n" in output
    assert "beyond the limit 15.0" in output


def test_programs_and_store_traffic_grow_no_faster_than_the_job(accelerator):
    script = Path(__file__).parents[2] / "benchmarks/pod_programs.py"
    status, output = scripts.run_fresh(script, 256, 4096, **accelerator)
    assert status == 0
    small, large = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert (small["rank"], large["rank"]) == (255, 4095)
    assert small["programs"] == large["programs"] >= 6
    # Ranks have more digits.
    assert small["bytes"] < large["bytes"] < 16 * 1.5 * small["bytes"]
    assert 0 < large["store_calls"] <= small["store_calls"]
