"""Detectors, which connect a backbone, a neck and a head."""
