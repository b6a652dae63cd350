"""Conversion of a head's dense output to detections, without any OpenMMLab dependency."""
