"""Compares the explicit key lists of config validation with the installed packages' source."""

import ast
import inspect
import re
import textwrap

from mmengine import registry
from mmengine.hooks import CheckpointHook
from mmengine.optim import DefaultOptimWrapperConstructor

import s2anet.registry  # noqa: F401  (registers the s2anet scope)
from s2anet.engine.config.validation import FORWARDING_PACKAGES, KWARGS_CONSUMERS, PARAMWISE_KEYS

# isort: split
import mmdet.registry  # noqa: F401  (registers the mmdet scope)

VALIDATED_REGISTRIES = (
    *("HOOKS", "PARAM_SCHEDULERS", "LOOPS", "METRICS", "TRANSFORMS", "VISUALIZERS", "VISBACKENDS"),
    *("LOG_PROCESSORS", "DATASETS", "DATA_SAMPLERS", "OPTIM_WRAPPERS", "OPTIMIZERS"),
)


def is_kwargs_consumer(cls):
    """Return whether `cls.__init__` uses its **kwargs for anything but one call on `super()`."""
    if not inspect.isfunction(constructor := vars(cls).get("__init__")):
        return False
    parameters = inspect.signature(constructor).parameters.values()
    if not (name := next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)):
        return False
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))))
    use_count = sum(isinstance(node, ast.Name) and node.id == name for node in nodes)
    calls = [ast.unparse(node) for node in nodes if isinstance(node, ast.Call)]
    is_forwarded = any(call.startswith("super(") and call.endswith(f"**{name})") for call in calls)
    return use_count != 1 or not is_forwarded


def test_paramwise_keys_match_mmengine_source():
    source = inspect.getsource(DefaultOptimWrapperConstructor.add_params)
    assert set(re.findall(r"paramwise_cfg\.get\(\s*['\"](\w+)", source)) == set(PARAMWISE_KEYS)


def test_kwargs_consumers_match_source():
    classes = set()
    for name in VALIDATED_REGISTRIES:
        root = getattr(registry, name)
        for scoped in (root, *filter(None, map(root.children.get, ("mmdet", "s2anet")))):
            scoped.import_from_location()
            registered = filter(inspect.isclass, scoped.module_dict.values())
            classes |= {base for cls in registered for base in cls.__mro__}
    consumers = {
        cls.__name__
        for cls in classes - {CheckpointHook}
        if cls.__module__.partition(".")[0] in FORWARDING_PACKAGES and is_kwargs_consumer(cls)
    }
    assert consumers == set(KWARGS_CONSUMERS)
