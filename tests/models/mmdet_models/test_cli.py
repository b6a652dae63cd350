"""Tests of the s2anet commands on mmdet's own models."""

from s2anet.cli import main
from s2anet.engine import load_config
from tests.models.mmdet_models.training import get_small_options
from tests.support.engine_fixtures import skip_config_formatting


def test_cli_checkpoint_with_missing_keys_trains_but_fails_test(coco, capsys):
    for name, work_dir in (
        ("atss_r18_fpn_ssdd", "plain"),
        ("atss_r18_fpn_aligned_ssdd", "aligned"),
    ):
        cfg = load_config(name, get_small_options(load_config(name)) | {"work_dir": work_dir})
        skip_config_formatting(cfg).dump(f"{work_dir}.py")
    assert main(["train", "plain.py"]) == 0
    assert " loss " in capsys.readouterr().out
    checkpoint = "plain/epoch_1.pth"
    assert main(["test", "plain.py", checkpoint]) == 0
    assert main(["train", "aligned.py", "--cfg-options", f"load_from={checkpoint}"]) == 0
    assert "missing: alignment." in capsys.readouterr().out
    assert main(["test", "aligned.py", checkpoint]) == 1
    assert "missing: alignment." in capsys.readouterr().err
