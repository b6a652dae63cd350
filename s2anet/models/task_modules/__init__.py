"""Anchor generators, assigners and training targets."""
