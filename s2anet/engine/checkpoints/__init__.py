"""Locates and reads checkpoints, and loads their weights."""
