"""Run `s2anet test` from the path that mmdet users expect."""

import sys

from s2anet.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
