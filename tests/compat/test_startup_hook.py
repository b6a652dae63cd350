"""Tests of the import hooks in s2anet_mmcv.pth. Each needs a new interpreter."""

import os
import subprocess
import sys

import pytest


def run_python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_mmcv_ops_imported_before_s2anet_name_missing_op():
    result = run_python(
        "import sys; assert 's2anet' not in sys.modules\n"
        "import torch, mmcv.ops\n"
        "mmcv.ops.box_iou_quadri(torch.zeros(1, 8), torch.zeros(1, 8))"
    )
    assert "NotImplementedError: the mmcv op 'box_iou_quadri'" in result.stderr


@pytest.mark.parametrize("module", ["s2anet.registry", "s2anet.apis.backends.pytorch"])
def test_startup_hook_disabled_stub_is_installed_by_s2anet(module):
    result = run_python(
        "try: import mmcv._ext\n"
        "except ImportError as error: print(error)\n"
        f"import {module}, mmcv._ext",
        S2ANET_STARTUP_HOOK="0",
    )
    assert "No module named 'mmcv._ext'" in result.stdout
    assert result.returncode == 0, result.stderr


def test_compiled_extension_takes_precedence_over_stub(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    (tmp_path / "mmcv/_ext.py").write_text("nms = 'compiled'")
    code = (
        "import s2anet.compat.mmcv_ext; s2anet.compat.mmcv_ext.install_import_hooks()\n"
        "import mmcv._ext; print(mmcv._ext.nms)"
    )
    assert run_python(code, PYTHONPATH=str(tmp_path)).stdout.strip() == "compiled"


def test_mmengine_import_with_empty_yapf_cache_succeeds(tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    assert run_python("import yapf", S2ANET_STARTUP_HOOK="0", **cache).returncode == 0
    for grammar in tmp_path.rglob("*.pickle"):
        grammar.write_bytes(b"")  # its state between the rename and the flush
    code = "from mmengine import Config; print(Config(dict(sizes=[1, 2])).pretty_text, end='')"
    result = run_python(code, **cache)
    assert result.returncode == 0, result.stderr
    assert "".join(result.stdout.split()) == "sizes=[1,2,]"
