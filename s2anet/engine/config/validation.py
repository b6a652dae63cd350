"""Validates the keys inside a config's sections before anything is built from them.

mmengine builds most sections late, builds some only for another command, and reads others with
`.get()`, so it reports an invalid key late or never.
"""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from mmengine import registry
from mmengine.config import Config
from mmengine.hooks import CheckpointHook
from mmengine.registry import Registry
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from mmengine.utils.dl_utils import set_multi_processing
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader

from s2anet.datasets.directory_names import ROLES
from s2anet.engine.config.fields import is_s2anet_config
from s2anet.errors import UserError, check_key, format_suggestion
from s2anet.utils.nested import flatten_config

Section = Mapping[str, Any]

RESERVED_KEYS = ("type", "_scope_", "_delete_")
AMP_KEYS = ("loss_scale", "dtype")  # valid with --amp; without it, training rejects them
ENV_CFG_KEYS = ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit")
# The keys that mmengine's DefaultOptimWrapperConstructor reads.
PARAMWISE_KEYS = (
    *("custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult"),
    *("flat_decay_mult", "bypass_duplicate", "dcn_offset_lr_mult"),
)
# Every transformer config in mmdet lists these, whether or not the model has such weights.
OPTIONAL_CUSTOM_KEYS = ("absolute_pos_embed", "relative_position_bias_table", "norm")
SCALAR_TYPE_NAMES = {bool: "True or False", int: "a number", float: "a number"}
# By registry: the keys that mmengine removes from a section before it calls the constructor.
BUILDER_KEYS = {
    registry.HOOKS.name: ("priority",),
    registry.PARAM_SCHEDULERS.name: ("convert_to_iter_based",),
    registry.OPTIM_WRAPPERS.name: ("constructor", "paramwise_cfg"),
}
# By registry: the arguments that are components too, and the registry of each.
NESTED_REGISTRIES = {
    registry.DATASETS.name: {
        **dict.fromkeys(("dataset", "datasets"), registry.DATASETS),
        "pipeline": registry.TRANSFORMS,
    },
    registry.OPTIM_WRAPPERS.name: {"optimizer": registry.OPTIMIZERS},
    registry.VISUALIZERS.name: {"vis_backends": registry.VISBACKENDS},
}
FIELD_REGISTRIES = {
    "custom_hooks": registry.HOOKS,
    "param_scheduler": registry.PARAM_SCHEDULERS,
    "val_cfg": registry.LOOPS,
    "test_cfg": registry.LOOPS,
    "val_evaluator": registry.METRICS,
    "test_evaluator": registry.METRICS,
    "tta_pipeline": registry.TRANSFORMS,
    "visualizer": registry.VISUALIZERS,
    "log_processor": registry.LOG_PROCESSORS,
}
DEFAULT_TYPES = {"val_cfg": "ValLoop", "test_cfg": "TestLoop", "log_processor": "LogProcessor"}
# A constructor in these packages passes its **kwargs to its base class,
FORWARDING_PACKAGES = ("mmengine", "mmcv", "mmdet", "s2anet")
# except in these classes. Models are omitted: their keys are checked only after a failed build.
KWARGS_CONSUMERS = (
    *("EMAHook", "RandomResize", "RandomChoiceResize", "ResizeShortestEdge"),
    *("InferencerLoader", "MultiBranch", "DSDLDetDataset", "ManagerMixin"),
)


@dataclass
class _AutoScaleLR:
    """The schema of the `auto_scale_lr` section."""

    enable: bool
    base_batch_size: int
    max_factor: float


def check_settings(cfg: Config) -> None:
    """Raise `UserError` for an invalid key or type in any section of `cfg` except `model`."""
    validator = _Validator(cfg)
    for path, field_registry in FIELD_REGISTRIES.items():
        if field_registry is registry.METRICS and not is_s2anet_config(cfg):
            continue  # some of mmdet's configs train correctly but have an invalid test_evaluator
        section = validator.settings.get(path)
        if isinstance(section, dict) and "metrics" in section:
            path, section = f"{path}.metrics", section["metrics"]
        if isinstance(section, dict) and path in DEFAULT_TYPES:
            section = {"type": DEFAULT_TYPES[path], **section}
        validator.check_component(path, section, field_registry)
    validator.check_default_hooks()
    for role in ROLES:
        validator.check_dataloader(f"{role}_dataloader")
    validator.check_train_loop()
    validator.check_optim_wrapper()
    validator.check_keys("env_cfg", ENV_CFG_KEYS)
    for path, target in (
        ("auto_scale_lr", _AutoScaleLR),
        ("env_cfg.mp_cfg", set_multi_processing),
        ("randomness", Runner.set_randomness),
    ):
        validator.check_arguments(path, validator.get_section(path), target)


def check_custom_keys(cfg: Config, model: nn.Module) -> None:
    """Raise `UserError` for a key of `paramwise_cfg.custom_keys` that no weight of `model` has."""
    if not is_s2anet_config(cfg):  # mmdet's configs list layers that only some of their models have
        return
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for key in _Validator(cfg).get_section("optim_wrapper.paramwise_cfg.custom_keys"):
        if key not in OPTIONAL_CUSTOM_KEYS and not any(key in name for name in names):
            segments = {segment for name in names for segment in name.split(".")}
            hint = format_suggestion(key, segments) or " Remove it."
            raise UserError(f"paramwise_cfg.custom_keys: no weight's name contains {key!r}.{hint}")


def explain_model_error(cfg: Config, error: Exception) -> None:
    """Raise a `UserError` that names the invalid key or type, if one caused the model's `error`.

    `cfg.model` cannot be validated before it is built, because a layer may remove keys from the
    sections of its components.
    """
    match = re.search(r"keyword argument '(\w+)'|(\w+) is not in the \S+ registry", str(error))
    if not match:
        return
    key, type_name = match.groups()
    validator, valid_keys_by_path = _Validator(cfg), {}
    for path, section in validator.values_by_path.items():
        if not (path.partition(".")[0] == "model" and isinstance(section, dict)):
            continue
        if key in section or str(section.get("type")).rpartition(".")[2] == type_name:
            parameters = {}
            if "type" in section:
                cls = validator.resolve_type(path, section, registry.MODELS, registry.TASK_UTILS)
                parameters = _get_parameters(cls) or {}
            if key and key not in parameters:
                valid_keys_by_path[path] = {*(parameters or section)} - {key, *RESERVED_KEYS}
    if len(valid_keys_by_path) == 1:  # otherwise the failing section is ambiguous
        ((path, valid_keys),) = valid_keys_by_path.items()
        check_key(path, key, valid_keys)


@cache
def _get_parameters(target: Any) -> dict[str, inspect.Parameter] | None:
    """Return the named parameters of the class or function `target`.

    For a class they include those of the base classes that receive its **kwargs. The result is
    None if any key may be valid, as for a user's class that takes **kwargs.
    """
    is_class = inspect.isclass(target)
    owners = [c for c in target.__mro__[:-1] if "__init__" in vars(c)] if is_class else [target]
    parameters: dict[str, inspect.Parameter] = {}
    for owner in owners:
        declared = inspect.signature(owner.__init__ if is_class else owner).parameters.values()
        named = {p.name: p for p in declared if p.name != "self" and "VAR" not in p.kind.name}
        parameters = named | parameters
        # CheckpointHook accepts any keyword, and fails on it when it first saves.
        if owner is CheckpointHook or not any(p.kind is p.VAR_KEYWORD for p in declared):
            break
        forwards_kwargs = is_class and owner.__module__.partition(".")[0] in FORWARDING_PACKAGES
        if not forwards_kwargs or owner.__name__ in KWARGS_CONSUMERS:
            return None
    return parameters


class _Validator:
    """Checks of a config's sections, each of which is identified by its dotted `path`."""

    def __init__(self, cfg: Config) -> None:
        self.settings = cfg.to_dict()
        self.values_by_path = dict(flatten_config(self.settings, with_sections=True))

    def get_section(self, path: str) -> Section:
        value = self.values_by_path.get(path)
        return value if isinstance(value, dict) else {}

    def resolve_type(self, path: str, section: Section, *registries: Registry) -> Any:
        """Return the class for the `type` of `section` from the first of `registries` with it."""
        if not isinstance(name := section["type"], str):
            return name
        candidates: list[str] = []
        for root in registries:
            with root.switch_scope_and_registry(self._get_scope(path)) as scoped:
                if cls := scoped.get(name):
                    return cls
                candidates += [*scoped.module_dict, *root.module_dict]
            if s2anet_registry := root.children.get("s2anet"):
                s2anet_registry.import_from_location()
                candidates += [f"s2anet.{key}" for key in s2anet_registry.module_dict]
        raise UserError(f"{path}.type: there is no {name}.{format_suggestion(name, candidates)}")

    def check_keys(self, path: str, valid_keys: Collection[str]) -> None:
        for key in self.get_section(path):
            if key not in RESERVED_KEYS:
                check_key(path, key, valid_keys)

    def check_arguments(self, path: str, section: Section, target: Any, *extra_keys: str) -> None:
        """Check that each key of `section` is a parameter of `target` or one of `extra_keys`."""
        if (parameters := _get_parameters(target)) is None:
            return
        for key, value in section.items():
            if key in (*RESERVED_KEYS, *extra_keys):
                continue
            check_key(path, key, (*parameters, *extra_keys), self._iter_other_paths(path, key))
            # The command line passes a misspelled number or boolean as a string.
            annotation = parameters[key].annotation
            expected = isinstance(annotation, type) and SCALAR_TYPE_NAMES.get(annotation)
            if expected and isinstance(value, str):
                raise UserError(f"{path}.{key} must be {expected}, got {value!r}")

    def check_component(self, path: str, section: Any, root: Registry, *extra_keys: str) -> None:
        """Check a `section`, or a list of them, that the registry `root` builds, recursively."""
        if isinstance(section, list | tuple):
            for index, item in enumerate(section):
                self.check_component(f"{path}.{index}", item, root)
        elif isinstance(section, dict) and "type" in section:
            cls = self.resolve_type(path, section, root)
            self.check_arguments(path, section, cls, *extra_keys, *BUILDER_KEYS.get(root.name, ()))
            for key, nested_root in NESTED_REGISTRIES.get(root.name, {}).items():
                self.check_component(f"{path}.{key}", section.get(key), nested_root)
            # Other wrappers, such as Albu, may list the transforms of another library.
            if cls.__module__.startswith("mmcv.transforms"):
                self.check_component(f"{path}.transforms", section.get("transforms"), root)

    def check_default_hooks(self) -> None:
        hooks = self.get_section("default_hooks")
        typed_hooks = [k for k, hook in hooks.items() if isinstance(hook, dict) and "type" in hook]
        for name, hook in hooks.items():
            if isinstance(hook, dict):
                check_key("default_hooks", name, typed_hooks)
            self.check_component(f"default_hooks.{name}", hook, registry.HOOKS)

    def check_dataloader(self, path: str) -> None:
        section = self.get_section(path)
        extra_keys = "num_batch_per_epoch", "disable_subprocess_warning"
        self.check_arguments(path, section, DataLoader, *extra_keys)
        self.check_component(f"{path}.dataset", section.get("dataset"), registry.DATASETS)
        for key in ("sampler", "batch_sampler"):
            self.check_component(f"{path}.{key}", section.get(key), registry.DATA_SAMPLERS)

    def check_train_loop(self) -> None:
        section = self.get_section("train_cfg")
        default_type = EpochBasedTrainLoop if section.get("by_epoch") else IterBasedTrainLoop
        loop = {"type": default_type, **section}
        self.check_component("train_cfg", loop, registry.LOOPS, "by_epoch", "max_minutes")

    def check_optim_wrapper(self) -> None:
        section = self.get_section("optim_wrapper")
        if "optimizer" not in section or "constructor" in section:  # any key may then be valid
            return
        wrapper = {"type": "OptimWrapper", **section}
        self.check_component("optim_wrapper", wrapper, registry.OPTIM_WRAPPERS, *AMP_KEYS)
        clip_grad = self.get_section("optim_wrapper.clip_grad")
        clip_function = clip_grad_value_ if clip_grad.get("type") == "value" else clip_grad_norm_
        self.check_arguments("optim_wrapper.clip_grad", clip_grad, clip_function)
        self.check_keys("optim_wrapper.paramwise_cfg", PARAMWISE_KEYS)
        if "type" in (optimizer := self.get_section("optim_wrapper.optimizer")):
            cls = self.resolve_type("optim_wrapper.optimizer", optimizer, registry.OPTIMIZERS)
            path = "optim_wrapper.paramwise_cfg.custom_keys"
            for name, group in self.get_section(path).items():
                self.check_arguments(f"{path}.{name}", group, cls, "lr_mult", "decay_mult")

    def _get_scope(self, path: str) -> str | None:
        while path and "_scope_" not in self.get_section(path):
            path = path.rpartition(".")[0]
        return self.get_section(path).get("_scope_", self.settings.get("default_scope"))

    def _iter_other_paths(self, path: str, key: str) -> Iterator[str]:
        """Yield the other paths that end in `key`, in case it is in the wrong section."""
        return (p for p in self.values_by_path if p.endswith(f".{key}") and p != f"{path}.{key}")
