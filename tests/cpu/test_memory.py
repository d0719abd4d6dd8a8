"""Steps reuse their memory, and the rest of the program is not slowed for that."""

import scripts

# A step holds two values of 80 MB, which is more than a thread's arena keeps.
STEP = """
import resource
def faults(): return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
def resident_mb():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
def step():
    rows = torch.ones(5000, 8, device="xla") @ torch.ones(8, 4000, device="xla")
    assert (rows.softmax(1) * rows).amax().item() > 0
"""

THREADS = """
import ctypes, threading
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_size_t
def addresses_of_threads(count):
    found, all_there = [], threading.Barrier(count)
    def allocate():
        found.append(libc.malloc(5000))
        all_there.wait()
    threads = [threading.Thread(target=allocate) for _ in range(count)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    return found
"""


def numbers_from(tmp_path, source, **variables):
    status, output = scripts.run_fresh(scripts.write(tmp_path, source), **variables)
    assert status == 0, output
    return [int(word) for word in output.splitlines()[-1].split()]


def test_steps_take_no_new_pages_after_threads_have_loaded_a_model(tmp_path):
    source = """
addresses_of_threads(12)
step(), step()
before = faults()
for _ in range(3): step()
print(faults() - before)
"""
    assert numbers_from(tmp_path, STEP + THREADS + source)[0] < 1000


def test_a_large_value_that_has_to_move_leaves_no_pages_behind(tmp_path):
    source = """
def filled(mb):
    x = torch.arange(mb << 17, device="xla") * 3
    torch_xla.sync(wait=True)
    return x
filled(1)
before = resident_mb()
large, after_it = filled(200), filled(20)
del large
in_its_place = filled(20)
large = filled(200)
print(resident_mb() - before)
"""
    assert numbers_from(tmp_path, STEP + source)[0] < 300


def test_the_programs_threads_do_not_share_one_arena(tmp_path):
    source = """
step()
print(len({address >> 26 for address in addresses_of_threads(4)}))
"""
    assert numbers_from(tmp_path, STEP + THREADS + source) == [4]


def test_a_forked_worker_gets_none_of_the_devices_memory(tmp_path):
    source = """
held = torch.full((50 << 20,), 2.0, device="xla").cumsum(0)
torch_xla.sync(wait=True)
class Sizes(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, index):
        del globals()["held"]
        return resident_mb()
[worker] = torch.utils.data.DataLoader(Sizes(), num_workers=1, batch_size=None)
print(resident_mb() - worker, int(held[4].item()))
"""
    less, fifth = numbers_from(tmp_path, STEP + source)
    assert less > 150
    assert fifth == 10


def test_the_variable_lets_the_process_shrink(tmp_path):
    source = """
torch.ones(3, device="xla").sum().item()
before = resident_mb()
step()
print(resident_mb() - before)
"""
    assert numbers_from(tmp_path, STEP + source, LOCKSTEP_KEEP_FREED_MEMORY=0)[0] < 40
