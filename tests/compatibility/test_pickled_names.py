"""What a release has pickled still loads, under the same names.

released_names.txt has a line for each module that 3bd23e8 named in a pickle, with its public names.
"""

import io
import pickle
from pathlib import Path

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm

LINES = [
    each.split() for each in Path(__file__).with_name("released_names.txt").read_text().splitlines()
]

# Written by 3bd23e8: a tracker that has counted 3, a partial all_reduce and a warning.
RELEASED = (
    b"(lp0\nccopy_reg\n_reconstructor\np1\n(ctorch_xla.core._training\nRateTracker\np2\n"
    b"c__builtin__\nobject\np3\nNtp4\nRp5\n(dp6\nV_smooth_factor\np7\nF0.4\nsV_start\np8\nF0.0\n"
    b"sV_mark\np9\nF0.0\nsV_count\np10\nF3.0\nsV_count_at_mark\np11\nF0.0\nsV_rate\np12\nNsba"
    b"cfunctools\npartial\np13\n(ctorch_xla.core._collectives\nall_reduce\np14\ntp15\nRp16\n(g14\n"
    b"(Vsum\np17\ntp18\n(dp19\nNtp20\nbactorch_xla._diagnosis\nPerformanceWarning\np21\n(Vslow\n"
    b"p22\ntp23\nRp24\na."
)


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[0])
def test_a_name_loads_and_is_written_as_it_was(line):
    module, *names = line
    for name in names:
        reference = f"c{module}\n{name}\n".encode()
        assert pickle.dumps(pickle.loads(reference + b"."), 0).startswith(reference)


def test_a_released_pickle_loads_and_works():
    tracker, total, warning = pickle.loads(RELEASED)
    assert isinstance(tracker, xm.RateTracker)
    assert tracker.global_rate() > 0
    assert total(torch.ones(2, device="xla")).tolist() == [1, 1]
    assert (type(warning), str(warning)) == (torch_xla.PerformanceWarning, "slow")


def test_torch_load_matches_an_allowed_class_with_its_released_name():
    torch.save(xm.RateTracker(0.25), file := io.BytesIO())
    assert b"torch_xla.core._training\nRateTracker" in file.getvalue()
    file.seek(0)
    with torch.serialization.safe_globals([xm.RateTracker]):
        assert isinstance(torch.load(file), xm.RateTracker)
