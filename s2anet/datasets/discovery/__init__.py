"""Finds a dataset's splits on disk, and pairs its images with annotations."""
