import multiprocessing
import os

import pytest

os.environ.update(PJRT_DEVICE="CPU", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
for name in ("RANK", "WORLD_SIZE", "CPU_NUM_DEVICES", "MASTER_ADDR", "MASTER_PORT"):
    os.environ.pop(name, None)

# Ranks are forked from a server that has made the slow imports once.
multiprocessing.set_forkserver_preload(["pytest", "torch_xla.core.xla_model", "torch._dynamo"])
pytest.register_assert_rewrite("models", "ranks", "scripts")


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FALLBACK", "error")


@pytest.fixture(scope="session")
def accelerator(tmp_path_factory):
    import wrapper  # Only once the variables above are set.

    return wrapper.build(tmp_path_factory.mktemp("accelerator"))
