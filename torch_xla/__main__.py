"""`python -m torch_xla` describes the installation and tests it on two ranks."""

import sys

from torch_xla._diagnosis import doctor

if __name__ == "__main__":
    sys.exit(doctor.main())
