"""Cuts images and annotations into tiles."""
