"""Fixtures that remove fixed costs from training runs whose tests do not depend on them."""

from types import SimpleNamespace

import pytest


@pytest.fixture
def fast_runs(monkeypatch):
    """Skip mmengine's `gc.collect` per dataset and curves.png, each slower than a short run."""
    monkeypatch.setattr("mmengine.dataset.base_dataset.gc", SimpleNamespace(collect=lambda: 0))
    monkeypatch.setattr("s2anet.engine.hooks.history.plot_curves", lambda *_: None)


def skip_config_formatting(cfg):
    """Return `cfg`, changed so that mmengine logs and saves it without running yapf."""
    vars(cfg)["_format_python_code"] = False
    return cfg
