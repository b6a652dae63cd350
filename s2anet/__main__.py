"""The entry point of `python -m s2anet`."""

import sys

from s2anet.cli import main

sys.exit(main())
