"""The MkDocs hook that writes the command and API references from the code."""

import argparse
import ast
from pathlib import Path
from typing import Any

from s2anet.cli import COMMANDS

PACKAGE = Path(__file__).resolve().parents[1] / "s2anet"
PACKAGES = ("ops", "layers", "models", "datasets", "engine")
TOP_LEVEL_NAMES = "train", "Run", "evaluate", "Detector", "Detections", "ImageDetections"
HELP_WIDTH = 90


def on_page_markdown(markdown: str, page: Any, **context: Any) -> str:
    """Append the generated sections to the `markdown` of commands.md and api.md."""
    sections = {"commands.md": _format_command_sections, "api.md": _format_api_sections}.get(
        page.file.src_uri, list
    )()
    return "\n\n".join([markdown, *sections])


def _format_command_sections() -> list[str]:
    sections = []
    for name, module in COMMANDS.items():
        parser = argparse.ArgumentParser(
            f"s2anet {name}",
            formatter_class=lambda prog: argparse.HelpFormatter(prog, width=HELP_WIDTH),
        )
        module.add_arguments(parser)
        sections.append(f"## {name}\n\n{module.HELP}\n\n```text\n{parser.format_help()}```")
    return sections


def _format_api_sections() -> list[str]:
    sections = ["## Training and predicting", *map(_format_entry, TOP_LEVEL_NAMES)]
    for module in PACKAGES:
        names = _read_public_names(module)
        sections += [f"## s2anet.{module}", *(_format_entry(f"{module}.{name}") for name in names)]
    return sections


def _format_entry(name: str) -> str:
    return f"::: s2anet.{name}\n    options:\n      heading_level: 3"


def _read_public_names(module: str) -> list[str]:
    """Parse `__all__` from the source of `module`, because importing it would load torch."""
    statements = ast.parse((PACKAGE / module / "__init__.py").read_text()).body
    assignments = {
        ast.unparse(s.targets[0]): s.value for s in statements if isinstance(s, ast.Assign)
    }
    return list(ast.literal_eval(assignments["__all__"]))
