"""Collects the names, signatures and flags that a release's manual shows."""

import argparse
import inspect
import pkgutil
import re
from pathlib import Path

import torch

import s2anet
from s2anet import cli, registry

REGISTRY_NAMES = (
    *("MODELS", "TASK_UTILS", "DATASETS", "TRANSFORMS", "HOOKS"),
    *("METRICS", "RUNNERS", "OPTIMIZERS", "PARAM_SCHEDULERS"),
)
API_PACKAGES = "ops", "layers", "models", "datasets", "engine"
# Names that the manual shows outside the API page.
GUIDE_NAMES = (
    "s2anet.engine.hooks.step_log:StepReader.after_steps",
    "s2anet.errors:UserError.__init__",
    "s2anet.models:DeltaCoder.decode",
    "s2anet.models:DeltaCoder.encode",
    "s2anet.models:S2ANetHead.align_features",
    "s2anet.models:S2ANetHead.detect",
    "s2anet.models:S2ANetHead.named_stages",
    "s2anet.models:S2ANetHead.on_level",
    "s2anet.ops:reference",
    "s2anet.progress:run_progress",
)
REPOSITORY_ROOT = Path(s2anet.__file__).parents[1]


def describe_parameters(value):
    """Return "KIND name=default" for each parameter, or [] for a property or a module."""
    if not callable(value):
        return []
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(value).parameters.values()
    ]


def describe_arguments(command):
    """Return a command's flags by name, and its positional arguments by index."""
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    positionals = [action for action in parser._actions if not action.option_strings]
    return {
        name: {"nargs": action.nargs, "choices": list(action.choices or ())}
        for action in parser._actions
        for name in action.option_strings or [str(positionals.index(action))]
    }


def list_registered_types():
    for name in API_PACKAGES:
        module = pkgutil.resolve_name(f"s2anet.{name}")
        for public_name in module.__all__:
            getattr(module, public_name)
    return {name: getattr(registry, name).module_dict for name in REGISTRY_NAMES}


def list_operator_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in schemas if schema.name.startswith("s2anet::"))


def list_config_paths():
    root = REPOSITORY_ROOT / "configs"
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py"))


def read_api_page(site_directory):
    """Return the object under each heading of the built API page, by its public import path."""
    page = (site_directory / "api/index.html").read_text(encoding="utf-8")
    objects = {}
    for anchor in re.findall(r'<h[345] id="(s2anet\.[\w.]+)"', page):
        parts = anchor.split(".")
        if (
            parts[1] in API_PACKAGES
            and parts[2] in pkgutil.resolve_name(f"s2anet.{parts[1]}").__all__
        ):
            path = f"s2anet.{parts[1]}:{'.'.join(parts[2:])}"
        else:  # the first section, whose names are exported by s2anet itself
            class_index = next((i for i, part in enumerate(parts) if part[0].isupper()), -1)
            path = f"s2anet:{'.'.join(parts[class_index:])}"
        objects[path] = pkgutil.resolve_name(anchor)
    return objects


def collect_surface(site_directory):
    """Return what surface.json records. `site_directory` holds the release's built manual."""
    objects = read_api_page(site_directory)
    top_level_names = [f"s2anet:{name}" for name in s2anet.__all__]
    objects |= {path: pkgutil.resolve_name(path) for path in (*top_level_names, *GUIDE_NAMES)}
    pages = [*site_directory.rglob("*.html"), *(REPOSITORY_ROOT / "configs").rglob("*.py")]
    documented_words = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    return {
        "signatures": {path: describe_parameters(value) for path, value in objects.items()},
        "commands": {name: describe_arguments(command) for name, command in cli.COMMANDS.items()},
        # A .pt2 export holds the forward operators' schemas.
        "operators": [
            schema
            for schema in list_operator_schemas()
            if "_grad" not in schema and "backward" not in schema
        ],
        "types": {
            f"{registry_name}:{name}": describe_parameters(value)
            for registry_name, types in list_registered_types().items()
            for name, value in types.items()
            if name in documented_words
        },
        "configs": list_config_paths(),
    }
