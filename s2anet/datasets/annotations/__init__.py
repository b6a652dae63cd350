"""Annotation files, and the checks and class names that all formats share."""
