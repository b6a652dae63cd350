"""Tests of parsing a stored config without executing it."""

import math

import pytest

from s2anet.engine.converters.stored_config import Unreadable, parse_config, require_readable
from s2anet.errors import UserError


def test_parse_config_matches_exec():
    text = (
        "import math\n"
        "root, PI = 'ignored', 0\n"
        "data_root = 'data/'\n"
        "norm = dict(mean=[1.5, -2], to_rgb=True)\n"
        "steps = [dict(type='Normalize', **norm)] + [{'a': None, **norm}]\n"
        "model = dict(beta=1.0 / 9.0, angles=(0., math.pi / 3), file=data_root + 'a', n=2 ** 3,\n"
        "             first=norm['mean'][0], half=7 // 2 * 2 - 1)  # a comment\n"
    )
    namespace = {}
    exec(text, namespace)
    assert parse_config(text) == {k: namespace[k] for k in ("data_root", "norm", "steps", "model")}
    assert namespace["model"]["angles"][1] == math.pi / 3


def test_parse_config_executes_nothing(tmp_path):
    marker = tmp_path / "marker"
    parsed = parse_config(
        f"open({str(marker)!r}, 'w')\n"
        f"model = dict(depth=50, side=__import__('os').mkdir({str(marker)!r}))\n"
        "size = 3\n"
    )
    assert not marker.exists() and parsed["size"] == 3 and parsed["model"]["depth"] == 50
    with pytest.raises(UserError, match="line 2 of its stored config computes a part of model"):
        require_readable(parsed["model"], "model")


@pytest.mark.parametrize(
    "change", ["model['depth'] = 101", "model.update(depth=101)", "if x:\n    model = {}"]
)
def test_parse_config_modified_variable_is_unreadable(change):
    assert parse_config(f"model = dict(depth=50)\n{change}")["model"] == Unreadable(2)


@pytest.mark.parametrize(
    "value", ["[0] * 10 ** 12", "9 ** 9 ** 9", "1 / 0", "undefined", "{[]: 1}"]
)
def test_parse_config_costly_or_failing_expression_is_unreadable(value):
    assert parse_config(f"a = {value}") == {"a": Unreadable(1)}


@pytest.mark.parametrize(
    "text",
    [
        "a = [0]\n" + "a = [a, a]\n" * 99,
        "a = 'x'\n" + "a = a + a\n" * 99,
        "a = " + "[" * 9999,
        "a = (",
    ],
    ids=["lists", "text", "depth", "syntax"],
)
def test_parse_config_oversized_or_invalid_text_is_rejected(text):
    with pytest.raises(UserError, match="its stored config"):
        parse_config(text)
