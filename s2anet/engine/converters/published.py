"""The published weights that can be passed by name in place of a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from s2anet.utils.cache import get_cache_root

MMROTATE_URL = "https://download.openmmlab.com/mmrotate/v0.1.0/s2anet"
IMAGENET_NORMALIZATION = {
    "mean": [123.675, 116.28, 103.53],
    "std": [58.395, 57.12, 57.375],
    "to_rgb": True,
}


@dataclass(frozen=True)
class PublishedWeights:
    """A downloadable checkpoint.

    Attributes:
        source: the project that publishes it.
        score: the mAP that `source` reports on the test split of DOTA 1.0 or HRSC2016.
        sha256: a prefix of the file's hash. If None, `url` is a page that needs a browser.
        config: used with the defaults of `lineage`, in place of the file's settings and classes.
    """

    name: str
    source: str
    lineage: str
    score: float
    url: str
    sha256: str | None = None
    license: str = "Apache-2.0"
    config: dict[str, Any] = field(default_factory=lambda: {"img_norm_cfg": IMAGENET_NORMALIZATION})

    @property
    def cache_path(self) -> Path:
        """The file's location in the cache, whether or not it has been downloaded."""
        return get_cache_root() / "weights" / f"{self.name}.pth"


MMROTATE_WEIGHTS = (  # name, score, config, hash prefix
    ("s2anet-r50-dota", 73.91, "s2anet_r50_fpn_1x_dota_le135", "5dfcf396"),
    ("s2anet-r50-dota-fp16", 74.19, "s2anet_r50_fpn_fp16_1x_dota_le135", "5cac515c"),
)
AUTHORS_WEIGHTS = (  # name, score, branch, Google Drive file ID
    ("s2anet-r50-dota-authors", 74.04, "master", "1OyKKhc1rgexf8otCex6XGiJIsb8fZBNQ"),
    ("s2anet-r50-dota-ms", 79.42, "original", "1W-JPfoBPHdOxY6KqsD0ZhhLjqNBS7UUN"),
    ("s2anet-r101-dota-ms", 79.15, "original", "1Jkbx-WvKhokEOlWR7WLKxTpH4hDTp-Tb"),
    ("s2anet-r101-hrsc", 90.00, "master", "1T11d37BJXA__8t99CttRPHYqqOKtJOVw"),
)


def _iter_published_weights() -> Iterator[PublishedWeights]:
    for name, score, config, sha256 in MMROTATE_WEIGHTS:
        url = f"{MMROTATE_URL}/{config}/{config}-{sha256}.pth"
        yield PublishedWeights(name, "mmrotate", "mmrotate0", score, url, sha256)
    for name, score, branch, file_id in AUTHORS_WEIGHTS:
        url = f"https://drive.google.com/file/d/{file_id}/view"
        yield PublishedWeights(name, "csuhan/s2anet", f"authors_{branch}", score, url)


PUBLISHED_WEIGHTS = {entry.name: entry for entry in _iter_published_weights()}
