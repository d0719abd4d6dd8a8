"""Runs seed after seed for a time, and prints what differs from eager."""

import argparse
import collections
import itertools
import os
import sys
import time

import torch

from fuzz import checks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=1)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--shown", type=int, default=2, help="examples for each subject")
parser.add_argument("--sharded", action="store_true", help="splits inputs at random")
options = parser.parse_args()
if options.sharded:
    os.environ["XLA_USE_SPMD"] = "1"
    os.environ.setdefault("CPU_NUM_DEVICES", "4")

torch.set_num_threads(1)
deadline = time.monotonic() + 60 * options.minutes
counts = collections.Counter()
for seed in itertools.count(options.first):
    try:
        found = checks.findings(seed)
    except Exception as error:
        found = [(type(error).__name__, f"seed {seed}: {error}")]
    for subject, text in found:
        counts[subject] += 1
        if counts[subject] <= options.shown:
            print(f"{subject}: {text}", flush=True)
    if time.monotonic() > deadline:
        break
print(
    f"{seed + 1 - options.first} programs from seed {options.first}: {dict(counts) or 'all agree'}"
)
sys.exit(bool(counts))
