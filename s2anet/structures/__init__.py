"""Geometry and data types, in NumPy."""
