"""`python -m torch_xla.preflight --for h100 train.py`; see docs/accelerators.md."""

import sys

from torch_xla._preflight import command

if __name__ == "__main__":
    sys.exit(command.main())
