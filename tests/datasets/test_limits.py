"""Files above the real size limits, read by a process with too little memory to load them."""

import struct
import subprocess
import sys
import zipfile

import pytest

LINE = b"P1 0.5 0 0 4 0 4 2 0 2\n"
READER_SCRIPT = """
import resource, sys
from pathlib import Path
import rasterio
from s2anet.datasets.annotations.formats import PARSERS, read_annotations
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.evaluation.results.dota_results import find_results, read_results
from s2anet.utils.limits import check_model_size

in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (250 << 20), resource.RLIM_INFINITY))
for path in map(Path, sys.argv[1:]):
    try:
        if path.suffix in PARSERS:
            read_annotations(path)
        elif path.suffix == ".pth":
            check_model_size(path)
        elif path.suffix in ("", ".zip"):
            read_results(find_results(path))
        else:
            open_raster(path)
        print(path, "is read")
    except UserError as error:
        print(error)
"""


def write_sparse_file(path, size):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
def test_readers_under_memory_limit_reject_huge_files_and_skip_blank_lines(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb:
        bomb.writestr("Task1_ship.txt", LINE * 12_000_000)
    raw = (tmp_path / "bomb.zip").read_bytes()
    understated = raw.replace(struct.pack("<I", len(LINE) * 12_000_000), struct.pack("<I", 99))
    (tmp_path / "understated.zip").write_bytes(understated)
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as many:
        for number in range(2001):
            many.writestr(f"Task1_P{number}.txt", LINE)
    with zipfile.ZipFile(tmp_path / "bzip2.zip", "w", zipfile.ZIP_BZIP2) as other_method:
        other_method.writestr("Task1_ship.txt", LINE)
    with zipfile.ZipFile(tmp_path / "packed.pth", "w") as packed:
        packed.writestr("data.pkl", b"")
        packed.getinfo("data.pkl").file_size = 17 << 30
    write_sparse_file(tmp_path / "huge.pth", 17 << 30)
    (tmp_path / "blank").mkdir()
    (tmp_path / "blank/Task1_ship.txt").write_bytes(b"\n" * (40 << 20) + LINE)
    for name in ("huge/Task1_ship.txt", "huge.txt", "huge.json", "huge.png", "huge.mp4"):
        write_sparse_file(tmp_path / name, 5 << 30)
    (tmp_path / "lines.txt").write_bytes(b"1\n" * 10_000_000)
    (tmp_path / "wide.txt").write_bytes(b"10 " * 10_000_000)
    (tmp_path / "tags.xml").write_bytes(b"<annotation>" + b"<a/>" * 6_000_000)
    size = 'rasterXSize="2000000000" rasterYSize="9"'
    (tmp_path / "vast.vrt").write_text(f'<VRTDataset {size}><VRTRasterBand band="1"/></VRTDataset>')
    expected = {
        "bomb.zip": "limit of 50 times its size",
        "understated.zip": "Bad CRC",
        "many.zip": "limit of 2,000 result files",
        "bzip2.zip": "unpack it first",
        "packed.pth": "limit of 16,384 MB",
        "huge.pth": "limit of 16,384 MB",
        "blank": "is read",
        "huge": "limit of 4,096 MB",
        "huge.txt": "limit of 64 MB",
        "huge.json": "limit of 2,048 MB",
        "huge.png": "too large to decode in full",
        "huge.mp4": "is a video",
        "lines.txt": "limit of 1,000,000 lines",
        "wide.txt": "limit of 100,000 characters",
        "tags.xml": "limit of 5,000,000 tags",
        "vast.vrt": "limit is 1,000,000 per side",
    }
    command = [sys.executable, "-c", READER_SCRIPT, *expected]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for (name, cause), line in zip(expected.items(), process.stdout.splitlines(), strict=True):
        assert name in line and cause in line
