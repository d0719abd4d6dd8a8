"""Builds the plugin that stands in for an accelerator; see cpp/plugin/wrapper.cpp."""

import subprocess
from pathlib import Path

import scripts
import torch_xla._plugins


def posing_as(name, built, devices=2):
    """Variables for `ranks.in_process`, under which the core takes it for that platform."""
    return {
        "PJRT_DEVICE": "OTHER",
        "PJRT_LIBRARY_PATH": built["WRAPPER_PATH"],
        "PJRT_NUM_DEVICES": devices,
        "WRAPPED_PLUGIN": built["WRAPPED_PLUGIN"],
        "WRAPPER_DEVICES": devices,
        "WRAPPER_NAME": name,
        "XLA_PERSISTENT_CACHE_PATH": "",
    } | scripts.QUICK_COMPILES


def build(folder):
    """Returns the variables under which a process takes it for CUDA's plugin and driver."""
    inner = torch_xla._plugins.current().find_plugin()
    library = Path(folder, "jax_plugins/xla_cuda13/xla_cuda_plugin.so")
    library.parent.mkdir(parents=True)
    source = Path(__file__).parent / "cpp/plugin/wrapper.cpp"
    options = ["-std=c++20", "-shared", "-fPIC", "-isystem", inner.parent / "include"]
    subprocess.run(["c++", *options, source, "-o", library], check=True)
    Path(folder, "libnvidia-ml.so.1").symlink_to(library)
    return {
        "WRAPPED_PLUGIN": inner,
        "WRAPPER_DEVICES": 2,
        "WRAPPER_PATH": library,
        "PYTHONPATH": folder,
        "LD_LIBRARY_PATH": folder,
        "PJRT_DEVICE": "CUDA",
        "XLA_PERSISTENT_CACHE_PATH": "",  # Tests make its compiler fail.
    }
