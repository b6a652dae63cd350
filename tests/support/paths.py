"""Paths in the checkout that tests read."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
RELEASE_FIXTURES = REPOSITORY_ROOT / "tests/compatibility"
TINY_CONFIG = REPOSITORY_ROOT / "tests/support/tiny_config.py"
