"""Finds the files that a config was read from, and the names that each file assigns and uses."""

import ast
import re
from itertools import pairwise
from pathlib import Path

from mmengine.config import Config

# mmengine's {{$NAME:default}}, which is not valid Python.
ENVIRONMENT_VARIABLE_PATTERN = re.compile(r"\{\{['\"]?\s*\$.*?\}\}")


def get_source_files(cfg: Config) -> list[Path]:
    """Return the files of `cfg`, each base before the files that inherit from it."""
    lines = (cfg.text or "").splitlines()  # mmengine puts each file's path above its text
    paths = [Path(line) for line in lines if line.endswith(".py") and Path(line).is_absolute()]
    paths += [Path(cfg.filename).absolute()] if cfg.filename else []
    return [path for path in dict.fromkeys(paths) if path.is_file()]


def get_assigned_names(path: Path) -> list[str]:
    """Return the names that the file `path` assigns at its top level, in order."""
    statements = (node for node in _parse_file(path).body if isinstance(node, ast.Assign))
    return [name.id for node in statements for name in node.targets if isinstance(name, ast.Name)]


def get_used_names(path: Path) -> set[str]:
    """Return the names of the variables that the file `path` reads."""
    names = (node for node in ast.walk(_parse_file(path)) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def get_inherited_names(path: Path) -> set[str]:
    """Return the names that `path` reads from `_base_`, by attribute, index, `get` or `pop`."""
    return set(re.findall(r"_base_(?:\.get\(|\.pop\(|\.|\[)['\"]?(\w+)", _read_source(path)))


def get_saved_names(path: Path) -> list[str]:
    """Return the fields that a run saved in `path`, or an empty list if no run saved the file.

    mmengine writes the fields sorted and without `_base_`, so a name out of order was added later.
    """
    names = get_assigned_names(path)
    sorted_count = next((i + 1 for i, (a, b) in enumerate(pairwise(names)) if a >= b), len(names))
    is_saved = "_base_" not in names and {"model", "work_dir"} <= set(names[:sorted_count])
    return names[:sorted_count] if is_saved else []


def is_saved_config(path: Path) -> bool:
    """Return whether `path` is a config that a run saved in its work directory."""
    return path.is_file() and bool(get_saved_names(path))


def _read_source(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.suffix == ".py" else ""


def _parse_file(path: Path) -> ast.Module:
    try:
        return ast.parse(ENVIRONMENT_VARIABLE_PATTERN.sub("None", _read_source(path)))
    except (SyntaxError, ValueError):  # an unrelated file in a work directory
        return ast.Module([], [])
