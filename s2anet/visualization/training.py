"""Training curves and sample grids."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PANEL_TITLES = {"loss": "Training loss", "mAP": "Validation score", "lr": "Learning rate"}
MAX_GRID_COLUMNS = 4
GRID_GAP = 4  # in pixels


def plot_curves(rows: Mapping[int, Mapping[str, float]], path: Path) -> None:
    """Plot `rows`, each step's values by name, to `path`. A name's prefix selects its panel."""
    names = dict.fromkeys(name for row in rows.values() for name in row)
    panels = {}
    for prefix, title in PANEL_TITLES.items():
        if series := [name for name in names if name.startswith(prefix)]:
            panels[title] = series
    figure = Figure(figsize=(4.5 * len(panels), 4))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.13, top=0.91, wspace=0.25)
    for index, (title, series) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), index)
        for name in series:
            steps = [step for step, row in rows.items() if name in row]
            marker = "o" if len(steps) < 40 else None
            values = [rows[step][name] for step in steps]
            axes.plot(steps, values, label=name, marker=marker, markersize=3)
        axes.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    figure.savefig(path)


def make_image_grid(images: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange `images`, which may differ in size, in a grid on black."""
    height, width = np.max([image.shape[:2] for image in images], axis=0) + GRID_GAP
    columns = min(MAX_GRID_COLUMNS, len(images))
    grid = np.zeros((-(-len(images) // columns) * height, columns * width, 3), dtype=np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * height, index % columns * width
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid
