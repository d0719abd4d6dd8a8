"""TPU set-up, against a made-up sysfs and a metadata server on loopback. libtpu is never loaded."""

import http.server
import os
import threading

import pytest

import scripts
from torch_xla import _plugins
from torch_xla._job import launch
from torch_xla._plugins import tpu
from torch_xla._settings.places import Place

CHIPS = {2: 0x27, 3: 0x27, 4: 0x5E, "5p": 0x62, "5e": 0x63, 6: 0x6F, 7: 0x76}


class Metadata(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/computeMetadata/v1/instance/attributes/")
        self.server.asked.append(name)
        is_known = name in self.server.attributes and self.headers["Metadata-Flavor"] == "Google"
        self.send_response(200 if is_known else 404)
        self.end_headers()
        self.wfile.write(self.server.attributes.get(name, "").encode())

    def log_message(self, *_):
        pass


class Machine(http.server.HTTPServer):
    def __init__(self, sysfs):
        super().__init__(("127.0.0.1", 0), Metadata)
        self.sysfs, self.asked, self.attributes = sysfs, [], {}
        self.plug_in(0x1AE0, 0x42)  # A network card.
        self.plug_in(0x8086, 0x27)

    def plug_in(self, vendor, device):
        slot = self.sysfs / f"0000:00:{len(list(self.sysfs.iterdir())):02x}.0"
        slot.mkdir()
        (slot / "vendor").write_text(f"{vendor:#06x}\n")
        (slot / "device").write_text(f"{device:#06x}\n")

    def become(self, generation, chips, hosts="w0:1:10.0.0.1", **facts):
        for _ in range(chips):
            self.plug_in(0x1AE0, CHIPS[generation])
        self.attributes["tpu-env"] = "".join(f"{k}: '{v}'\n" for k, v in facts.items())
        self.attributes["worker-network-endpoints"] = hosts


@pytest.fixture
def machine(tmp_path, monkeypatch):
    (sysfs := tmp_path / "sysfs").mkdir()
    with Machine(sysfs) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = {"GCE_METADATA_HOST": f"127.0.0.1:{server.server_port}", "PJRT_DEVICE": "TPU"}
        monkeypatch.setattr(os, "environ", os.environ | address)
        monkeypatch.setattr(tpu, "PCI_DEVICES", sysfs)
        monkeypatch.setattr(tpu, "VFIO_GROUPS", tmp_path)
        yield server
        server.shutdown()
    tpu._chips.cache_clear()
    tpu.describe.cache_clear()


def variables_of(place):
    tpu.set_variables(place)
    return {k: v for k, v in os.environ.items() if k.startswith(("TPU_", "CLOUD_TPU"))}


def bounds(hosts, chips):
    return {"TPU_PROCESS_BOUNDS": hosts, "TPU_CHIPS_PER_PROCESS_BOUNDS": chips}


@pytest.mark.parametrize(
    ("generation", "kind", "chips", "facts", "process_bounds", "devices"),
    [
        (2, "v2-8", 4, {}, "2,2,1", 8),
        (3, "v3-8", 4, {}, "2,2,1", 8),
        (4, "v4-8", 4, bounds("1,1,1", "2,2,1"), "2,2,1", 4),
        ("5e", "v5litepod-8", 8, bounds("1,1,1", "2,4,1"), "2,4,1", 8),
        ("5p", "v5p-8", 4, bounds("1,1,1", "2,2,1"), "2,2,1", 4),
        (6, "v6e-4", 4, bounds("1,1,1", "2,2,1"), "2,2,1", 4),
        (7, "tpu7x-8", 8, bounds("1,1,1", "2,2,1"), "2,2,1,2", 8),
    ],
)
def test_one_host(machine, generation, kind, chips, facts, process_bounds, devices):
    machine.become(generation, chips, ACCELERATOR_TYPE=kind, WORKER_ID=0, **facts)
    assert (_plugins.current().process_count(), _plugins.current().host_device_count()) == (
        chips,
        devices,
    )
    assert not machine.asked
    assert variables_of(Place("job", 2, chips, 2, chips)) == {
        **bounds(process_bounds, one_chip := "1,1,1,1" if generation == 7 else "1,1,1"),
        "TPU_HOST_BOUNDS": process_bounds,
        "TPU_CHIPS_PER_HOST_BOUNDS": one_chip,
        "CLOUD_TPU_TASK_ID": "2",
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{8476 + i}" for i in range(chips)),
        "TPU_PROCESS_PORT": "8478",
        "TPU_VISIBLE_CHIPS": "2",
        **({"TPU_MEGACORE": "megacore_dense"} if generation == 4 else {}),
    }


@pytest.mark.parametrize("source", ["metadata", "bare names", "variables"])
def test_a_pod(machine, source):
    hosts = [f"10.0.0.{i}" for i in range(1, 5)]
    listed = ",".join(hosts if source == "bare names" else (f"w:7:{host}" for host in hosts))
    machine.become(
        "5p", 4, listed, ACCELERATOR_TYPE="v5p-32", WORKER_ID=3, **bounds("1,1,4", "2,2,1")
    )
    if source == "variables":
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE="v5p-32",
            TPU_HOST_BOUNDS="1,1,4",
            TPU_CHIPS_PER_HOST_BOUNDS="2,2,1",
            TPU_WORKER_ID="3",
            TPU_WORKER_HOSTNAMES=",".join(hosts),
        )
    ranks = launch._rank_variables(4)
    _plugins.current().place_ranks(ranks)
    told = [ranks[1].get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]
    assert told == ["13", "16", "10.0.0.1", "12355"]
    variables = variables_of(Place("job", 13, 16, 1, 4))
    assert (variables["TPU_PROCESS_BOUNDS"], variables["CLOUD_TPU_TASK_ID"]) == ("2,2,4", "13")
    addresses = variables["TPU_PROCESS_ADDRESSES"].split(",")
    assert (len(addresses), addresses[13]) == (16, "10.0.0.4:8477")
    assert bool(machine.asked) == (source != "variables")


def test_the_hosts_of_a_v3_pod_follow_from_its_size(machine):
    machine.become(3, 4, ",".join("abcdefgh"), ACCELERATOR_TYPE="v3-64", WORKER_ID=1)
    assert variables_of(Place("job", 4, 32, 0, 4))["TPU_PROCESS_BOUNDS"] == "4,8,1"


@pytest.mark.parametrize(("place", "chips"), [(None, "2,2,1"), (Place("alone"), "1,1,1")])
def test_a_lone_process_waits_for_no_other_host(machine, place, chips):
    machine.become(6, 4, "a,b", ACCELERATOR_TYPE="v6e-8", WORKER_ID=1, **bounds("1,2,1", "2,2,1"))
    assert bounds("1,1,1", chips).items() <= variables_of(place).items()


@pytest.mark.parametrize("sign", ["groups", "variable"])
def test_a_container_counts_only_the_chips_that_it_was_given(machine, tmp_path, sign):
    machine.become("5e", 4, ACCELERATOR_TYPE="v5litepod-4", **bounds("1,1,1", "2,2,1"))
    for group, slot in enumerate(sorted(machine.sysfs.iterdir())):
        (slot / "iommu_group").symlink_to(f"../../iommu_groups/{group}")
    if sign == "groups":
        (tmp_path / "4").touch()
    else:
        os.environ["TPU_CHIPS_PER_HOST_BOUNDS"] = "1,1,1"
    assert _plugins.current().host_device_count() == 1
    assert variables_of(None)["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"


def test_without_a_chip_nothing_is_asked(machine):
    with pytest.raises(RuntimeError, match="no TPU chip"):
        tpu.describe()
    assert not machine.asked


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (None, "cannot read the TPU's tpu-env .* TPU_SKIP_MDS_QUERY"),
        ({}, "TPU_PROCESS_BOUNDS or TPU_HOST_BOUNDS is not given"),
        (bounds("two", "2,2,1"), "must be like '2,2,1', not 'two'"),
        (bounds("1,1,2", "2,2,1"), "has 2 hosts, but"),
        (bounds("1,1,1", "2,2,1"), "needs 4 processes .* but the job has 3"),
    ],
)
def test_a_bad_topology_is_named(machine, facts, message):
    machine.become(4, 4, ACCELERATOR_TYPE="v4-8", WORKER_ID=0, **facts or {})
    if facts is None:
        machine.attributes.clear()
    with pytest.raises(RuntimeError, match=message):
        variables_of(Place("job", 0, 3, 0, 3))


def test_ranks_follow_the_order_of_the_devices(machine, accelerator, tmp_path):
    machine.become("5e", 2, ACCELERATOR_TYPE="v5litepod-2", **bounds("1,1,1", "1,2,1"))
    script = scripts.write(
        tmp_path,
        f"""
        import pathlib
        torch_xla._plugins.tpu.PCI_DEVICES = pathlib.Path({str(machine.sysfs)!r})
        os.environ["WRAPPER_JOB"] = "10,2" if os.environ.get("LOCAL_RANK") == "0" else "0,2"
        def main(index):
            chip = os.environ["TPU_VISIBLE_CHIPS"]
            say("chip", chip, "is", index, "of", xr.world_size(), xr.device_type())
        if __name__ == "__main__":
            torch_xla.launch(main)
        """,
    )
    chosen = {"PJRT_DEVICE": "", "TPU_LIBRARY_PATH": accelerator["WRAPPER_PATH"]}
    status, output = scripts.run_fresh(script, **accelerator | chosen)
    assert status == 0
    assert "chip 0 is 1 of 2 TPU" in output
    assert "chip 1 is 0 of 2 TPU" in output
    assert output.count("client: max_inflight_computations=32 ml_framework_name") == 2
