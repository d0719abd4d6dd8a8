"""NVIDIA GPUs, through the plugin that JAX publishes."""

import contextlib
import ctypes
import functools
import warnings
from pathlib import Path

import torch

from torch_xla._plugins import packages
from torch_xla._plugins.platform import Platform
from torch_xla._settings import environment, places
from torch_xla._settings.environment import Options
from torch_xla._settings.places import Place

# The plugin shares NVIDIA's libraries with torch, so it should be for the same CUDA.
_MAJORS = ("12", "13") if (torch.version.cuda or "").startswith("12") else ("13", "12")
# The rest is for NCCL, cuDNN and the programs' code.
MEMORY_FRACTION = 0.9

# Each after those that it needs.
_LIBRARIES = (
    "cudart", "nvJitLink", "nvrtc", "cublasLt", "cublas", "nccl", "cupti", "cusparse", "cusolver",
    "cufft", "nvshmem_host", "cudnn",
)  # fmt: skip


class Cuda(Platform):
    package = f"jax-cuda{_MAJORS[0]}-plugin[with-cuda]"

    def find_library(self) -> Path | None:
        return find_library()

    def require_device(self) -> None:
        if _installed_count() is None:
            raise RuntimeError(
                "PJRT_DEVICE is CUDA, but no NVIDIA driver answers. Install one so that "
                "`nvidia-smi` works, or set PJRT_DEVICE=CPU."
            )
        if device_count() == 0:
            visible = environment.read_all().get("CUDA_VISIBLE_DEVICES")
            raise RuntimeError(
                f"PJRT_DEVICE is CUDA, but no GPU is visible (CUDA_VISIBLE_DEVICES is "
                f"{visible!r}). Expose one, or set PJRT_DEVICE=CPU."
            )

    def process_count(self) -> int:
        return device_count()

    def prepare(self, plugin: Path, place: Place | None) -> tuple[Options, Options]:
        options = _client_options(place), compiler_options(plugin, packages.folders_of("nvidia"))
        _preload_libraries(plugin)
        return options

    def plugin_variables(self) -> dict[str, str]:
        return compiler_variables()


def find_library() -> Path | None:
    names = (f"xla_cuda{major}/xla_cuda_plugin.so" for major in _MAJORS)
    return packages.find_file("jax_plugins", *names)


@functools.cache
def _installed_count() -> int | None:
    """None without a driver. NVML, unlike CUDA itself, leaves a process free to fork."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
        if (count := torch.cuda._raw_device_count_nvml()) >= 0:
            return count
    return None


def device_count() -> int:
    installed, visible = _installed_count(), torch.cuda._parse_visible_devices()
    if not installed:
        return 0
    # CUDA stops at the first number that names no device. UUIDs are taken on trust.
    beyond = (i for i, each in enumerate(visible) if isinstance(each, int) and each >= installed)
    return next(beyond, len(visible))


def _client_options(place: Place | None) -> Options:
    """A process that is no rank sees every GPU."""
    # A pool that grows is in pieces, which may each be too small for a step's temporaries. But one
    # that is taken at once would leave nothing for torch's own CUDA tensors.
    is_alone = not torch.cuda.is_initialized()
    options: Options = {"preallocate": is_alone, "memory_fraction": MEMORY_FRACTION}
    if place is None:
        return options
    # A scheduler may show each rank its own GPU alone.
    has_own = device_count() == 1 and not places.is_from_launch()
    index = 0 if has_own and environment.exists("CUDA_VISIBLE_DEVICES") else place.local_rank
    if index >= device_count():
        raise RuntimeError(
            f"local rank {index} has no GPU: this host shows {device_count()}. Start one process "
            "for each."
        )
    return options | {
        "visible_devices": [index],
        "node_id": place.rank,
        "num_nodes": place.world_size,
    }


def compiler_options(plugin: Path, nvidia_folders: list[Path]) -> Options:
    options: Options = {
        # Shared tuning makes a compile wait for other ranks, which may never compile that program.
        "xla_gpu_shard_autotuning": False,
        # Triton's products take in a quotient that follows them, and make it approximate.
        "xla_gpu_enable_triton_gemm": False,
    }
    wheel = "cuda_nvcc" if plugin.parent.name == "xla_cuda12" else "cu13"
    for folder in nvidia_folders:
        # Otherwise a toolkit of the system's, which may be older, would win.
        if (folder / wheel / "nvvm" / "libdevice").is_dir():
            options["xla_gpu_cuda_data_dir"] = str(folder / wheel)
    return options


def compiler_variables() -> dict[str, str]:
    """XLA's own float32 quotient is approximate: one number in six, over itself, is not 1. Only a
    flag changes that. The user's come last, and so prevail."""
    flags = environment.read_text("XLA_FLAGS")
    if flags and not flags.startswith("-"):  # XLA takes that for the name of a file of flags.
        flags = Path(flags).read_text()
    return {"XLA_FLAGS": f"--xla_backend_extra_options=-nvptx-prec-divf32=2 {flags}".strip()}


def _preload_libraries(plugin: Path) -> None:
    """The plugin looks for NVIDIA's wheels only beside itself. What is missing, it reports."""
    is_13 = plugin.parent.name != "xla_cuda12"
    for name in _LIBRARIES:
        found = [
            path
            for folder in packages.folders_of("nvidia")
            for path in folder.glob(f"*/lib/lib{name}.so.*")
        ]
        suited = [path for path in found if (path.parts[-3] == "cu13") == is_13]
        for path in sorted(suited or found)[:1]:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))
