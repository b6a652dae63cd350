"""Records a release's public surface and stored files. README.md describes how to run it."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from shapes import write_data
from surface import collect_surface

from s2anet import cli

SCRIPT_DIRECTORY = Path(__file__).resolve().parent


def run_command(line):
    assert cli.main(line.split()) == 0, line


def record_stored_files(config, output_directory):
    """Write the fixtures, and return the field names of the CSV and GeoJSON outputs."""
    write_data(Path("data"))
    shutil.copy(SCRIPT_DIRECTORY / config, "tiny.py")
    run_command("train tiny.py --data data --work-dir work")
    shutil.copy("work/epoch_11.pth", "model.pth")  # one epoch remains, to test resuming
    run_command("export model.pth model.onnx")
    run_command("test model.pth --data data --work-dir work/test")
    outputs = "--out detections.json --out detections.csv --out detections.geojson"
    run_command(f"predict model.pth data/val/images {outputs}")
    run_command("check data --json check.json")
    shutil.copy("work/tiny.py", output_directory / "saved_config.py")
    for name in (
        "model.pth",
        "model.onnx",
        "detections.json",
        "work/test/metrics.json",
        "check.json",
    ):
        shutil.copy(name, output_directory)
    header = Path("detections.csv").read_text().splitlines()[0]
    feature = json.loads(Path("detections.geojson").read_text())["features"][0]
    return {"csv": header.split(","), "geojson": list(feature["properties"])}


def write_surface(path, surface):
    """Write JSON with one entry on each line."""
    sections = []
    for name, section in surface.items():
        if isinstance(section, dict):
            lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            sections.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
        else:
            sections.append(f' "{name}": {json.dumps(section, indent=2)}')
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    site_directory, output_directory = (Path(name).resolve() for name in sys.argv[1:3])
    output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        os.environ["S2ANET_CACHE"] = "cache"
        fields = record_stored_files("tiny.py", output_directory)
        surface = collect_surface(site_directory) | {"fields": fields}
        write_surface(output_directory / "surface.json", surface)
