"""Tests of the config import hook on mmengine versions with other internals."""

import subprocess
import sys

import pytest

PROGRAM = """
from s2anet.compat.config_bases import install_import_hook
install_import_hook()
import mmengine.config.config as module
print({call})
"""


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("answer = 42", "module.answer"),
        ("class Config: answer = 42", "module.Config.answer"),
        (
            "class Config: _get_cfg_path = staticmethod(lambda cfg_path, filename, extra: extra)",
            "module.Config._get_cfg_path('a', 'b', 42)",
        ),
        (
            "class Config: _get_cfg_path = lambda self, cfg_path, filename: filename",
            "module.Config()._get_cfg_path('a', 42)",
        ),
    ],
)
def test_import_hook_unknown_mmengine_is_unchanged(tmp_path, source, call):
    (directory := tmp_path / "mmengine/config").mkdir(parents=True)
    for package in directory, directory.parent:
        (package / "__init__.py").touch()
    (directory / "config.py").write_text(source)
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("42\n", "")
