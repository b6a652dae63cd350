"""Tests that invalid configs raise `UserError`, and that bugs keep their exception."""

import pytest

from s2anet.engine.config.build_errors import convert_config_errors
from s2anet.engine.converters import model_cards
from s2anet.engine.converters.third_party import ThirdPartyCheckpoint
from s2anet.errors import UserError
from s2anet.models.dense_heads import stage
from s2anet.registry import MODELS


def build_head(**settings):
    with convert_config_errors("model"):
        MODELS.build(
            {"type": "s2anet.S2ANetHead", "in_channels": 8, "feat_channels": 8, **settings}
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 3}, "unexpected keyword argument 'width'"),
        ({"stacked_convs": "two"}, "stacked_convs must be an integer, got 'two'"),
        ({"anchors": {"strides": 8}}, "strides must be a list, got 8"),
        ({"fam": 5}, "fam must be a dict"),
        ({"odm": {"coder": {"stds": 1}}}, "stds must be a list"),
        ({"odm": {"assigner": {"pos_iou_thr": 0.1}}}, "neg_iou_thr <= pos_iou_thr"),
    ],
)
def test_build_invalid_config_raises_user_error(settings, message):
    with pytest.raises(UserError, match=message):
        build_head(**settings)


def test_build_internal_bug_keeps_exception(monkeypatch):
    monkeypatch.setattr(stage, "DEFAULT_COMPONENTS", {})
    with pytest.raises(KeyError):
        build_head()


def test_translate_checkpoint_internal_bug_keeps_exception(monkeypatch):
    monkeypatch.setattr(model_cards, "_build_card", lambda *_: [][0])
    with pytest.raises(IndexError):
        model_cards.translate_checkpoint(ThirdPartyCheckpoint(None, {}, {"model": {}}), None)
