"""Reading of full images and their headers."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from s2anet.datasets.images.decoding import CorruptImageWarning
from s2anet.datasets.images.io import read_image, read_image_size
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_read_image_any_mode_returns_three_channels(tmp_path, mode):
    Image.new("RGB", (7, 5), (204, 204, 204)).convert(mode).save(tmp_path / "é.png")
    np.testing.assert_array_equal(read_image(tmp_path / "é.png"), np.full((5, 7, 3), 204))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_read_image_size_exif_orientation_matches_pixels(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (7, 5)).save(path, exif=exif)
    assert read_image_size(path) == read_image(path).shape[1::-1]


def test_read_image_size_above_pillow_limit_succeeds(tmp_path):
    Image.new("1", (15_000, 14_000)).save(tmp_path / "a.png")
    assert read_image_size(tmp_path / "a.png") == (15_000, 14_000)


@pytest.mark.parametrize("reader", [read_image_size, read_image])
def test_reader_unusable_file_reports_name_and_cause(tmp_path, reader):
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("not an image")
    cv2.imwrite(str(tmp_path / "deep.png"), np.full((4, 4), 900, dtype=np.uint16))
    causes = {"empty": "damaged", "text": "damaged", "gone": "No such file"}
    causes |= {"deep": "8 bits"} if reader is read_image else {}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=rf"{name}\.png.*{cause}"):
            reader(tmp_path / f"{name}.png")


@pytest.mark.parametrize("reader", [read_image_size, read_image])
def test_reader_decompression_bomb_is_rejected_from_header(tmp_path, reader):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    raw = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + raw[24:29]
    (tmp_path / "a.png").write_bytes(
        raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]
    )
    with pytest.raises(UserError, match="60000 x 60000 pixels; the limit"):
        reader(tmp_path / "a.png")


@pytest.mark.parametrize("reader", [read_image_size, read_image, open_raster])
def test_reader_video_file_is_reported_as_video(tmp_path, reader):
    (tmp_path / "a.mov").write_bytes(b"\0\0\0\x14ftypqt  ")
    with pytest.raises(UserError, match=r"a\.mov is a video"):
        reader(tmp_path / "a.mov")


def encode_jpeg(**options):
    noise = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(cv2.resize(noise, (96, 96))).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reader", [read_image, open_raster])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"quality": 100}, {"optimize": True}]
)
@pytest.mark.parametrize("end", [b"\xff\xd9", b""])
def test_reader_jpeg_with_zeroed_tail_is_reported(tmp_path, reader, options, end):
    intact = encode_jpeg(**options)
    (tmp_path / "a.png").write_bytes(intact[: len(intact) // 2] + bytes(len(intact) // 2) + end)
    with pytest.raises((UserError, CorruptImageWarning), match=r"a\.png.* damaged"):
        reader(tmp_path / "a.png")


@pytest.mark.filterwarnings("error")
def test_read_image_nonstandard_intact_jpeg_is_decoded(tmp_path):
    intact, path = encode_jpeg(), tmp_path / "a.jpg"
    expected = cv2.imdecode(np.frombuffer(intact, np.uint8), cv2.IMREAD_COLOR)
    newer_jfif, padded = intact[:11] + b"\2" + intact[12:], intact[:-2] + bytes(500) + intact[-2:]
    for content in (intact, intact + b"a trailer" * 99, newer_jfif):
        path.write_bytes(content)
        np.testing.assert_array_equal(read_image(path), expected)
    path.write_bytes(padded)
    with pytest.warns(CorruptImageWarning):
        np.testing.assert_array_equal(read_image(path), expected)
