"""`python -m torch_xla` describes the installation and tests it on two ranks."""

import sys

from torch_xla import _doctor

if __name__ == "__main__":
    sys.exit(_doctor.main())
