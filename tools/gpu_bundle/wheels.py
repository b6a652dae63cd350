"""Download of the wheels that the target machine lacks."""

import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# These wheels total over 100 MB, and common GPU container images include them.
PREINSTALLED_PACKAGES = (
    "torch",
    "torchvision",
    "numpy",
    "scipy",
    "opencv-python",
    "matplotlib",
    "pillow",
)
UNUSED_PACKAGES = ("polars", "ultralytics-platform")  # the Ultralytics benchmark imports neither
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]


def read_installed_packages(listing: Path | None) -> set[str]:
    """Return the package names in `listing`, the output of `pip list` or `pip freeze`."""
    lines = (
        listing.read_text(encoding="utf-8-sig").splitlines() if listing else PREINSTALLED_PACKAGES
    )
    names = {
        _normalize_name(match[0])
        for line in lines
        if (match := re.match(r"\w[\w.-]*", line.strip()))
    }
    if "torch" not in names:
        raise SystemExit(f"{listing} does not list torch. It should be the output of `pip list`.")
    return names


def download_missing(
    wheel: Path, extra_packages: Iterable[str], installed: set[str], python: str
) -> None:
    """Download the transitive requirements of `wheel` and `extra_packages` next to `wheel`.

    Packages in `installed` are skipped. `python` is the target machine's Python version.
    """
    available, visited_wheels = {*installed, *UNUSED_PACKAGES}, {wheel}
    requirements = [*_read_requirements(wheel, python), *map(Requirement, extra_packages)]
    while missing := [
        requirement
        for requirement in requirements
        if _normalize_name(requirement.name) not in available
    ]:
        available |= {_normalize_name(requirement.name) for requirement in missing}
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={wheel.parent}"]
        command += [*PLATFORMS, "--platform=manylinux2014_x86_64"]
        pins = (
            f"{_prefer_headless(requirement.name)}{requirement.specifier}"
            for requirement in missing
        )
        subprocess.run([*command, *pins], check=True)
        new_wheels = set(wheel.parent.glob("*.whl")) - visited_wheels
        visited_wheels |= new_wheels
        requirements = [
            requirement
            for path in sorted(new_wheels)
            for requirement in _read_requirements(path, python)
        ]


def _read_requirements(wheel: Path, python: str) -> list[Requirement]:
    (dist_info,) = (p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    target = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    requirements = map(Requirement, PathDistribution(dist_info).requires or ())
    return [
        requirement
        for requirement in requirements
        if not requirement.marker or requirement.marker.evaluate(target)
    ]


def _normalize_name(package: str) -> str:
    """Return the canonical name of `package`. All OpenCV or mmcv builds share one name."""
    return re.sub(r"^(opencv|mmcv)-.*", r"\1", canonicalize_name(package))


def _prefer_headless(package: str) -> str:
    return "opencv-python-headless" if _normalize_name(package) == "opencv" else package
