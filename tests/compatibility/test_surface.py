"""A program, command line or config that follows the latest release's manual is accepted."""

import json
import pkgutil
from pathlib import Path

from s2anet import cli
from s2anet.engine import load_config
from tests.compatibility import surface

RECORDED = json.loads((Path(__file__).parent / "0.2.0/surface.json").read_text())


def find_breaking_changes(old, new):
    """Old parameters must keep their index, kind and default, and new ones must be optional."""
    positional = [parameter for parameter in old if parameter.startswith("POSITIONAL")]
    moved = [p for index, p in enumerate(positional) if new[index : index + 1] != [p]]
    removed = [p for p in old if p not in new and not p.startswith("VAR")]
    # The name of *args or **kwargs is not part of a call.
    new_kinds = {p.split()[0] for p in new}
    removed += [p for p in old if p.startswith("VAR") and p.split()[0] not in new_kinds]
    required = [p for p in new if p not in old and "=" not in p and not p.startswith("VAR")]
    return sorted({*moved, *removed, *required})


def compare_signatures(recorded, resolve_name):
    changes = {
        name: find_breaking_changes(old, surface.describe_parameters(resolve_name(name)))
        for name, old in recorded.items()
    }
    return {name: parameters for name, parameters in changes.items() if parameters}


def test_find_breaking_changes_detects_each_kind():
    a, b, c = (f"POSITIONAL_OR_KEYWORD {parameter}" for parameter in ("a", "b=1", "c=2"))
    assert find_breaking_changes([a, b], [a, b, c, "KEYWORD_ONLY d=3"]) == []
    assert find_breaking_changes([a, b], [a, c, b]) == find_breaking_changes([a, b], [a]) == [b]
    assert find_breaking_changes([a, b], [a, b.replace("1", "2")]) == [b]
    assert find_breaking_changes([a], [a, "KEYWORD_ONLY d"]) == ["KEYWORD_ONLY d"]
    assert find_breaking_changes([a, "VAR_KEYWORD k"], [a]) == ["VAR_KEYWORD k"]


def test_documented_functions_and_classes_accept_recorded_calls():
    assert compare_signatures(RECORDED["signatures"], pkgutil.resolve_name) == {}


def test_registered_types_accept_recorded_fields():
    types = {
        f"{registry_name}:{name}": value
        for registry_name, module_dict in surface.list_registered_types().items()
        for name, value in module_dict.items()
    }
    assert compare_signatures(RECORDED["types"], types.__getitem__) == {}


def test_commands_accept_recorded_arguments():
    for command, arguments in RECORDED["commands"].items():
        actual = surface.describe_arguments(cli.COMMANDS[command])
        assert [n for n in actual if n.isdigit()] == [n for n in arguments if n.isdigit()], command
        for name, expected in arguments.items():
            assert actual[name]["nargs"] == expected["nargs"], (command, name)
            assert set(expected["choices"]) <= set(actual[name]["choices"]), (command, name)


def test_forward_operator_schemas_are_unchanged():
    surface.list_registered_types()  # imports the modules that define the operators
    assert set(RECORDED["operators"]) - set(surface.list_operator_schemas()) == set()


def test_shipped_configs_keep_their_paths(tmp_path):
    assert set(RECORDED["configs"]) - set(surface.list_config_paths()) == set()
    (tmp_path / "custom.py").write_text("_base_ = 's2anet::s2anet_r50_fpn_1x_dota'\n")
    assert load_config(tmp_path / "custom.py").model.backbone.depth == 50
