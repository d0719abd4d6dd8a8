import multiprocessing
import os
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lockstep")

os.environ.update(PJRT_DEVICE="CPU", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
# Most of a test's time is XLA's compiler. An entry is keyed on all that the compiler was given.
os.environ.setdefault("XLA_PERSISTENT_CACHE_PATH", str(CACHE / "programs"))
for name in ("RANK", "WORLD_SIZE", "CPU_NUM_DEVICES", "MASTER_ADDR", "MASTER_PORT"):
    os.environ.pop(name, None)

# Ranks and most scripts are forked from a server that has made the slow imports once.
multiprocessing.set_forkserver_preload(
    ["pytest", "torch_xla.core.xla_model", "torch._dynamo", "torch._inductor.config"]
)
pytest.register_assert_rewrite("meshes", "models", "ranks", "scripts")


def pytest_collection_modifyitems(items):
    """A long test that started last would leave the other workers idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "error")


@pytest.fixture(scope="session")
def accelerator(tmp_path_factory):
    import wrapper  # Only once the variables above are set.

    return wrapper.build(tmp_path_factory.mktemp("accelerator"))
