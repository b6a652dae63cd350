"""Preparation of a directory that tests s2anet on a machine with torch and no network."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save

from gpu_bundle import wheels

CHECKOUT = Path(__file__).resolve().parents[2]
MAX_DATA_BYTES = 128 << 20
# The pretrained models that the stages load, and the prefixes of their unused weights.
BACKBONES = {
    "timm/resnet18.a1_in1k": ("layer4.", "fc."),
    "timm/convnext_tiny.fb_in1k": ("stages.3.", "head."),
}
EXTRA_PACKAGES = "pytest", "timm", "ultralytics-opencv-headless==8.4.190"
SPLITS = ("train", "val")
COPIED_PATHS = (
    *("tests/ops", "tests/engine", "tests/emulation", "tests/support", "tools/benchmarks"),
    *("tests/conftest.py", "pyproject.toml"),
)


def prepare_bundle(bundle: Path, data: Path, installed: Path | None, python: str) -> None:
    """Create the bundle.

    Args:
        bundle: the output directory, which must not exist.
        data: a directory with train/ and val/, each with images/ and labelTxt/.
        installed: the target machine's `pip list` output, or None for the default packages.
        python: the target machine's Python version.
    """
    if bundle.exists():
        raise SystemExit(f"{bundle} already exists. Choose a new directory, or remove it.")
    pairs, packages = _list_labeled_images(data), wheels.read_installed_packages(installed)
    bundle.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=bundle.parent) as temporary_directory:
        staging = Path(temporary_directory, "bundle")
        wheels.download_missing(_build_wheel(staging / "wheels"), EXTRA_PACKAGES, packages, python)
        _copy_checks(staging)
        _save_backbones(staging / "weights.zip")
        _copy_subset(pairs, data, staging / "data", MAX_DATA_BYTES)
        staging.rename(bundle)
    size = _measure_size(bundle) / 2**20
    print(f"{bundle} contains {size:.1f} MiB, for Python {python} on x86-64 Linux.")
    print(f"Copy it to the other machine, and run there: python {bundle.name}/check_gpu.py")


def _list_labeled_images(data: Path) -> list[tuple[Path, Path]]:
    pairs = []
    for split in SPLITS:
        images = sorted(data.glob(f"{split}/images/*.*"))
        candidates = [(image, data / split / "labelTxt" / f"{image.stem}.txt") for image in images]
        if not (split_pairs := [pair for pair in candidates if pair[1].exists()]):
            raise SystemExit(
                f"{data / split} must contain images/ and labelTxt/, as DOTA's splits do."
            )
        pairs += split_pairs
    return pairs


def _build_wheel(directory: Path) -> Path:
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]
    # Require the CUDA kernels, because the target machine may have no compiler.
    subprocess.run(
        [*command, directory, CHECKOUT], env={"S2ANET_CUDA": "1", **os.environ}, check=True
    )
    (wheel,) = directory.glob("s2anet-*.whl")
    return wheel


def _copy_checks(bundle: Path) -> None:
    for name in COPIED_PATHS:
        source, target = CHECKOUT / name, bundle / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            # tests/ops/cuda needs the kernel sources and a compiler.
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", "cuda"))
        else:
            shutil.copy(source, target)
    shutil.copy(Path(__file__).with_name("check.py"), bundle / "check_gpu.py")


def _save_backbones(path: Path) -> None:
    """Archive a hub cache with filters rounded to float16, and unused ones set to zero."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for model, unused in BACKBONES.items():
            source = Path(hf_hub_download(model, "model.safetensors"))
            weights = load_file(source)
            for key, value in weights.items():
                if value.ndim > 1:
                    weights[key] = value.half().zero_() if key.startswith(unused) else value.half()
            repository, revision = source.parents[2].name, source.parent.name
            archive.writestr(f"{repository}/refs/main", revision)
            archive.writestr(f"{repository}/snapshots/{revision}/{source.name}", save(weights))


def _copy_subset(pairs: list[tuple[Path, Path]], data: Path, target: Path, max_bytes: int) -> None:
    """Copy about `max_bytes` of the image and label `pairs`, sampled evenly from each split."""
    sizes = [sum(path.stat().st_size for path in pair) for pair in pairs]
    fraction, budget = max_bytes / sum(sizes), 0.0
    for pair, size in zip(pairs, sizes, strict=True):
        budget += fraction * size
        copies = [target / path.relative_to(data) for path in pair]
        if budget >= size or not copies[0].parent.exists():  # keep at least one image per split
            budget -= size
            for path, copy in zip(pair, copies, strict=True):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


def _measure_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
