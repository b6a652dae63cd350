"""Optimizers, schedulers and mixed precision."""
