"""A process of the sweep. A spawned one could not import these from `__main__`."""

import time

import torch

from opinfo import checks


def prepare(reference, sharding_seed):
    checks.reference, checks.sharding_seed = reference, sharding_seed
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.init()  # Or else the first worker would take most of the GPU's memory.


def outcomes_of(name, chosen, limit, end):
    outcomes = {}
    for check in chosen:
        if time.monotonic() > end:
            break
        try:
            fallbacks = checks.run_check(name, check, limit)
            outcomes[check] = ("fallback", " ".join(fallbacks)) if fallbacks else ("lowered", "")
        except checks.NotApplicableError:
            pass
        except Exception as error:
            outcomes[check] = "wrong", " ".join(f"{type(error).__name__}: {error}".split())[:500]
    return outcomes
