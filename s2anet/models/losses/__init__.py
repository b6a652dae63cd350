"""Losses on boxes, scores and feature maps."""
