"""Cloud TPUs. libtpu takes its place in a pod from variables, which must be set before it loads."""

import dataclasses
import functools
import math
import re
from pathlib import Path

import torch

from torch_xla._plugins import packages
from torch_xla._plugins.platform import Platform
from torch_xla._settings import environment, places
from torch_xla._settings.environment import Options
from torch_xla._settings.places import Place

PCI_DEVICES = Path("/sys/bus/pci/devices")
VFIO_GROUPS = Path("/dev/vfio")

_GOOGLE = 0x1AE0
_V2_OR_V3 = 0x0027
# Each of its chips counts as two.
_V7 = 0x0076
_CHIPS = {_V2_OR_V3, 0x0056, 0x005E, 0x0062, 0x0063, 0x006F, _V7, 0x007C, 0x0083}
_FIRST_PORT = 8476
# Of a part of one host, by the number of chips.
_PART_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1)}
# The hosts of v2 and v3, whose metadata does not give them, by the number of cores.
_HOST_BOUNDS = {
    8: "1,1,1", 32: "2,2,1", 64: "2,4,1", 128: "4,4,1", 256: "4,8,1", 512: "8,8,1",
    1024: "8,16,1", 2048: "16,16,1",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Slice:
    accelerator_type: str
    host_bounds: tuple[int, ...]
    chips_per_host: tuple[int, ...]
    worker: int
    hosts: tuple[str, ...]

    @property
    def generation(self) -> int:
        return _generation_of(self.accelerator_type)


class Tpu(Platform):
    package = "libtpu"
    # libtpu's processes find each other by its variables.
    needs_store = False
    # Ranks follow the order of the devices.
    decides_ranks = True
    is_offered_unasked = True

    def find_library(self) -> Path | None:
        if given := environment.read_path("TPU_LIBRARY_PATH"):
            return given if given.is_file() else None
        return packages.find_file("libtpu", "libtpu.so")

    def require_device(self) -> None:
        _require_chip()

    def process_count(self) -> int:
        return _process_count()

    def devices_per_process(self) -> int:
        return 2 if _V2_OR_V3 in _chips() else 1

    def place_ranks(self, variables: list[dict[str, str]]) -> None:
        """Every host of a pod runs the same script, and so starts its own part of one job."""
        pod = describe()
        if len(pod.hosts) == 1:
            return
        for index, own in enumerate(variables):
            del own["LOCKSTEP_JOB"]
            own["RANK"] = str(pod.worker * len(variables) + index)
            own["WORLD_SIZE"] = str(len(pod.hosts) * len(variables))
            own["MASTER_ADDR"] = places.given_master()[0] or pod.hosts[0]
            own["MASTER_PORT"] = str(places.master_address()[1])

    def prepare(self, plugin: Path, place: Place | None) -> tuple[Options, Options]:
        set_variables(place)
        return {
            "max_inflight_computations": 32,
            "ml_framework_name": "PyTorch/XLA",
            "ml_framework_version": torch.__version__,
        }, {}

    def accelerator_type(self) -> str:
        return describe().accelerator_type

    def self_test_ranks(self) -> int | None:
        """A TPU runs on all of its chips or on one."""
        return None


def _skips_metadata() -> bool:
    return bool(environment.read_text("TPU_SKIP_MDS_QUERY"))


@functools.cache
def _chips() -> list[int]:
    """Their kinds. A container's sysfs also lists the chips that were given to other containers."""

    def read(slot: Path, name: str) -> int:
        return int((slot / name).read_text(), 16)

    def is_given(slot: Path) -> bool:
        group = slot / "iommu_group"
        return group.is_symlink() and (VFIO_GROUPS / group.readlink().name).exists()

    slots = [path.parent for path in PCI_DEVICES.glob("*/vendor")]
    ours = [x for x in slots if read(x, "vendor") == _GOOGLE and read(x, "device") in _CHIPS]
    # Older chips have a driver of their own, and no VFIO group.
    kinds = [read(slot, "device") for slot in list(filter(is_given, ours)) or ours]
    if bounds := environment.read_text(name := "TPU_CHIPS_PER_HOST_BOUNDS"):
        return kinds[: math.prod(_bounds(name, bounds)[:3]) * (1 + (_V7 in kinds))]
    return kinds


def chip_count() -> int:
    return len(_chips())


def _process_count() -> int:
    """On this host. A chip belongs to one process."""
    bounds = environment.read_text("TPU_PROCESS_BOUNDS")
    if not bounds or _skips_metadata():
        return chip_count()
    return min(chip_count(), math.prod(_bounds("TPU_PROCESS_BOUNDS", bounds)))


def _require_chip() -> None:
    if chip_count() == 0:
        raise RuntimeError(
            "PJRT_DEVICE is TPU, but this machine has no TPU chip. Run on a TPU VM, or set "
            "PJRT_DEVICE=CPU."
        )


@functools.cache
def describe() -> Slice:
    _require_chip()  # Anywhere else, the metadata address is somebody else's or never answers.
    if _skips_metadata():
        facts = environment.read_all()
        hosts = facts.get("TPU_WORKER_HOSTNAMES", "").split(",")
    else:
        facts = dict(re.findall(r"(?m)^(\w+): *['\"]?([^'\"\n]*)", _ask_metadata("tpu-env")))
        endpoints = _ask_metadata("worker-network-endpoints").split(",")
        hosts = [endpoint.strip().split(":", 2)[-1] for endpoint in endpoints]

    def fact(*names: str) -> str:
        if value := next(filter(None, map(facts.get, names)), None):
            return value
        raise RuntimeError(f"the TPU's topology is incomplete: {' or '.join(names)} is not given")

    kind = fact("TPU_ACCELERATOR_TYPE", "ACCELERATOR_TYPE")
    if _generation_of(kind) < 4 and (cores := kind.rpartition("-")[2]).isdigit():
        facts.setdefault("TPU_HOST_BOUNDS", _HOST_BOUNDS.get(int(cores), ""))
        facts.setdefault("TPU_CHIPS_PER_HOST_BOUNDS", "2,2,1")
    host_bounds = _bounds("the hosts' bounds", fact("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"))
    chips = fact("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
    host_count = math.prod(host_bounds)
    if host_count == 1:
        whole, given = _bounds("the chips' bounds", chips), chip_count() // (1 + (_V7 in _chips()))
        own = _PART_BOUNDS.get(given, whole) if given < math.prod(whole[:3]) else whole
        return Slice(kind, host_bounds, own, 0, ("localhost",))
    worker = fact("CLOUD_TPU_TASK_ID", "TPU_WORKER_ID", "WORKER_ID")
    if len(hosts) != host_count or not worker.isdigit() or int(worker) >= host_count:
        raise RuntimeError(
            f"the TPU {kind} has {host_count} hosts, but this is worker {worker!r} among {hosts}. "
            "Check TPU_WORKER_ID and TPU_WORKER_HOSTNAMES."
        )
    return Slice(kind, host_bounds, _bounds("the chips' bounds", chips), int(worker), tuple(hosts))


def _generation_of(kind: str) -> int:
    if found := re.match(r"(?:v|tpu)(\d+)", kind):
        return int(found[1])
    raise RuntimeError(f"the TPU's accelerator type is {kind!r}, which names no generation")


def _bounds(name: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*){2,3}", text):
        raise RuntimeError(f"{name} must be like '2,2,1', not {text!r}")
    return tuple(map(int, text.split(",")))


def _ask_metadata(attribute: str) -> str:
    import urllib.request  # Slow to import, and only a TPU needs it.

    host = environment.read_text("GCE_METADATA_HOST") or "metadata.google.internal"
    url = f"http://{host}/computeMetadata/v1/instance/attributes/{attribute}"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=10
        ) as reply:
            return str(reply.read().decode())
    except OSError as error:
        raise RuntimeError(
            f"cannot read the TPU's {attribute} from {host} ({error}). Set TPU_SKIP_MDS_QUERY=1 "
            "and give the topology in variables, as docs/accelerators.md lists them."
        ) from error


def set_variables(place: Place | None) -> None:
    """A process that is no rank takes all chips of its host, and a lone rank takes one."""
    tpu = describe()
    if place is None or place.world_size == 1:
        chips = tpu.chips_per_host if place is None else (1, 1, 1)
        variables = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": _text(chips)}
        variables |= {"CLOUD_TPU_TASK_ID": "0"} | ({"TPU_VISIBLE_CHIPS": "0"} if place else {})
    else:
        variables = _variables_in_job(tpu, place)
    # With TPU_SKIP_MDS_QUERY, what these held described the host, and has been used.
    for name, value in variables.items():
        if _skips_metadata() and name != "TPU_VISIBLE_CHIPS":
            environment.update({name: value})
        environment.set_default(name, value)
    # libtpu knows the bounds by two names each, and a process is what it calls a host.
    for name in ("TPU_{}_BOUNDS", "TPU_CHIPS_PER_{}_BOUNDS"):
        environment.update({name.format("HOST"): environment.read_text(name.format("PROCESS"))})
    environment.set_default("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    if tpu.generation == 4:
        environment.set_default("TPU_MEGACORE", "megacore_dense")
    # That barrier wants the same program on every chip, and hangs otherwise.
    environment.add_flag("LIBTPU_INIT_ARGS", "--xla_tpu_use_enhanced_launch_barrier", "false")


def _variables_in_job(tpu: Slice, place: Place) -> dict[str, str]:
    local = _process_count()
    if place.world_size != local * len(tpu.hosts):
        raise RuntimeError(
            f"the TPU {tpu.accelerator_type} needs {local} processes on each of its "
            f"{len(tpu.hosts)} hosts, or a single one, but the job has {place.world_size}"
        )
    bounds = tuple(a * b for a, b in zip(tpu.host_bounds[:3], tpu.chips_per_host, strict=False))
    ports = range(_FIRST_PORT, _FIRST_PORT + local)
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1,1" if tpu.generation == 7 else "1,1,1",
        "TPU_PROCESS_BOUNDS": _text((*bounds, 2) if tpu.generation == 7 else bounds),
        "CLOUD_TPU_TASK_ID": str(tpu.worker * local + place.local_rank),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{port}" for host in tpu.hosts for port in ports),
        "TPU_PROCESS_PORT": str(ports[place.local_rank]),
        "TPU_VISIBLE_CHIPS": str(place.local_rank),
    }


def _text(bounds: tuple[int, ...]) -> str:
    return ",".join(map(str, bounds))
