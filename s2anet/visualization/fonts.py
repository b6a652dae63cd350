"""Text rendering with any installed font that covers the text's script."""

import warnings
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

FONT_SIZE, TEXT_HEIGHT, BASELINE = 14, 18, 14


@lru_cache(maxsize=1024)
def render_text(text: str) -> np.ndarray:
    """Return the (TEXT_HEIGHT, width, 1) alpha mask of `text`, with values from 0 to 1."""
    font = _find_font(text)
    if font is None:
        warnings.warn(
            f"no installed font can render {text!r}, so overlays show its code points; "
            "install one, such as Noto",
            stacklevel=2,
        )
        return render_text("".join(c if c.isascii() else f"[U+{ord(c):04X}]" for c in text))
    canvas = Image.new("L", (max(1, round(font.getlength(text))), TEXT_HEIGHT))
    ImageDraw.Draw(canvas).text((0, BASELINE), text, 255, font, anchor="ls")
    return np.asarray(canvas)[..., None] / 255


def _find_font(text: str) -> ImageFont.FreeTypeFont | None:
    # matplotlib, a dependency of mmdet, locates system fonts and bundles one with wide coverage.
    from matplotlib import get_data_path
    from matplotlib.ft2font import FT2Font

    default_path = f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf"
    for path in [default_path] if text.isascii() else [default_path, *_list_system_fonts()]:
        try:
            get_glyph_index = FT2Font(path).get_char_index
            if all(get_glyph_index(ord(char)) for char in text if char.isprintable()):
                return ImageFont.truetype(path, FONT_SIZE)
        except (OSError, RuntimeError):  # a corrupt or fixed-size font
            continue
    return None


@cache
def _list_system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    # LastResort has only placeholder glyphs.
    fonts = [path for path in findSystemFonts() if "LastResort" not in path]
    return sorted(fonts, key=lambda path: ("Regular" not in path, path))
