"""Tests of the cache for config formatting."""

import pytest
from mmengine.config import Config, config

from s2anet.compat.config_text import cache_config_formatting


def test_cache_config_formatting_keeps_text_and_restores_formatter():
    original, cfg = config.FormatCode, Config(dict(sizes=[1, 2]))
    expected = cfg.pretty_text
    with pytest.raises(KeyError), cache_config_formatting():
        assert config.FormatCode is not original and cfg.pretty_text == expected
        raise KeyError
    assert config.FormatCode is original
