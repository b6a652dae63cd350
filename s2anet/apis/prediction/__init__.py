"""Tiled prediction on images of any size, and batch prediction on files."""
