"""The entry point of ``python -m posthoc_uq``."""

import sys

from posthoc_uq.cli import main

if __name__ == "__main__":
    sys.exit(main())
