"""Overlays, console tables and HTML reports."""
