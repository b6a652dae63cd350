"""Windows: the positions of tiles in a scene."""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """A rectangle, in integer pixel coordinates of a scene that was first resampled by `scale`."""

    x: int
    y: int
    width: int
    height: int
    scale: float = 1.0

    def to_tile(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) `points` from scene coordinates to tile coordinates."""
        return points * self.scale - (self.x, self.y)

    def to_scene(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) `points` from tile coordinates to scene coordinates."""
        return np.add(points, (self.x, self.y)) / self.scale

    def slice_image(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of this window in `pixels`, an (H, W, ...) image at the window's scale."""
        return pixels[self.y : self.y + self.height, self.x : self.x + self.width]

    @property
    def scene_corners(self) -> np.ndarray:
        """[[left, top], [right, bottom]] in scene coordinates."""
        return self.to_scene(np.array([[0, 0], [self.width, self.height]]))


def make_sliding_windows(
    width: int, height: int, size: int, overlap: int, scale: float = 1.0
) -> list[Window]:
    """Cover a `width` x `height` scene, resampled by `scale`, with windows in row-major order.

    The windows are at most `size` x `size` and share `overlap` pixels. The last row and column are
    shifted back to end at the scene's edge.
    """
    width, height = max(1, round(width * scale)), max(1, round(height * scale))

    def list_offsets(length: int) -> list[int]:
        last = max(length - size, 0)
        return [*range(0, last, size - overlap), last]

    return [
        Window(x, y, min(size, width), min(size, height), scale)
        for y in list_offsets(height)
        for x in list_offsets(width)
    ]
