"""`python -m sennit`, which is also what `torchrun -m sennit` runs."""

import sys

from sennit.cli import main

if __name__ == "__main__":
    sys.exit(main())
