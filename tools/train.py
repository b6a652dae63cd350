"""Run `s2anet train` from the path that mmdet users expect."""

import sys

from s2anet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
