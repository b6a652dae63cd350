"""Fixtures for the command tests."""

import pytest


@pytest.fixture
def no_curve_plots(monkeypatch):
    """Skip curves.png, which takes longer to plot than a tiny model takes to train an epoch."""
    monkeypatch.setattr("s2anet.engine.hooks.history.plot_curves", lambda *arguments: None)
