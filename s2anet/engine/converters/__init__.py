"""Converts third-party checkpoints and configs, using only their keys, shapes and text.

A lineage is the implementation that trained a checkpoint. This package imports neither torch nor
OpenMMLab.
"""

LINEAGES = {
    "authors_original": "the authors' original code",
    "authors_master": "the authors' master branch",
    "mmrotate0": "mmrotate 0.x",
    "mmrotate1_le135": "mmrotate 1.x",
    "mmrotate1_le90": "mmrotate 1.x (le90)",
}
