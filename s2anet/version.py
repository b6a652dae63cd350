"""The version of s2anet."""

__version__ = "0.2.0"
