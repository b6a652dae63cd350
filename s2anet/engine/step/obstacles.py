"""Finds what in a run's model, optimizer wrapper or hooks prevents the fixed-shape step.

Each `find_` function returns a reason that completes "because ...", or None.
"""

from typing import Any

import torch
from mmdet.models import DetDataPreprocessor, SingleStageDetector
from mmengine.model import MMDistributedDataParallel, is_model_wrapper
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import Runner
from torch import nn

from s2anet.engine.optimizers.precision import BFloat16OptimWrapper
from s2anet.engine.runner_state import unwrap_model
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.ops import reference
from s2anet.ops.backend import get_backend

KNOWN_PACKAGES = {"s2anet", "mmengine", "mmdet", "mmcv", "timm", "torch"}
HOOK_PACKAGES = {"s2anet", "mmengine"}  # their hooks change neither the batch nor model settings
KNOWN_OPTIM_WRAPPERS = OptimWrapper, AmpOptimWrapper, BFloat16OptimWrapper


def find_step_obstacle(runner: Runner) -> str | None:
    """Return why `runner` must call the model's `train_step`."""
    model, wrapper = unwrap_model(runner.model), runner.optim_wrapper
    if not isinstance(getattr(model, "bbox_head", None), DenseHead):
        return "the model's head is not one of s2anet's"
    if _is_overridden(model, SingleStageDetector, "train_step"):
        return f"{type(model).__name__} has its own train_step"
    if type(wrapper) not in KNOWN_OPTIM_WRAPPERS:
        return f"optim_wrapper is a {type(wrapper).__name__}"
    if is_model_wrapper(runner.model) and (
        type(runner.model) is not MMDistributedDataParallel or runner.model.find_unused_parameters
    ):
        return "model_wrapper_cfg or find_unused_parameters is set"
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        return "SyncBatchNorm communicates in the forward pass"
    if any(weight.dtype != torch.float32 for weight in model.parameters()):
        return "some weights are not in float32"
    return None


def find_batch_obstacle(runner: Runner) -> str | None:
    """Return why `runner` needs mmdet's data samples instead of padded targets."""
    model = unwrap_model(runner.model)
    for component, base in (model, SingleStageDetector), (model.bbox_head, DenseHead):
        if _is_overridden(component, base, "loss"):
            return f"{type(component).__name__} has its own loss method"
    if _is_overridden(model, SingleStageDetector, "forward"):
        return f"{type(model).__name__} has its own forward method"
    preprocessor = model.data_preprocessor
    if type(preprocessor) not in (DetDataPreprocessor, NonBlockingPreprocessor):
        return f"the data preprocessor is a {type(preprocessor).__name__}"
    if preprocessor.batch_augments:
        return "the data preprocessor has batch_augments"
    return _find_hook_obstacle(runner, "before_train_iter", "the batch")


def find_capture_obstacle(runner: Runner) -> str | None:
    """Return why the step of `runner` must run eagerly. `OperatorTrace` finds run-time reasons."""
    model = unwrap_model(runner.model)
    if get_backend(next(model.parameters()).device) is reference:
        return "the reference ops run, and they read values back from the device"
    for stage in model.bbox_head.named_stages.values():
        if not stage.assigns_batches:
            return f"{type(stage.assigner).__name__}.assign is not decorated with accept_batches"
    return _find_hook_obstacle(runner, "after_train_iter", "the model")


def has_user_code(runner: Runner) -> bool:
    """Return whether a component or hook of `runner` may change the step between epochs."""
    stages = unwrap_model(runner.model).bbox_head.named_stages.values()
    components = [x for stage in stages for x in (stage.assigner, stage.coder)]
    packages = {_get_package(type(x)) for x in (*runner.model.modules(), *components)}
    hook_packages = {_get_package(type(hook)) for hook in runner.hooks}
    return not (packages <= KNOWN_PACKAGES and hook_packages <= HOOK_PACKAGES)


def _find_hook_obstacle(runner: Runner, method: str, subject: str) -> str | None:
    for hook in (hook for hook in runner.hooks if not getattr(hook, "capturable", False)):
        for name in method, f"_{method.replace('_train', '')}":  # Hook's default calls the second
            if _get_package(getattr(type(hook), name)) not in HOOK_PACKAGES:
                return (
                    f"{type(hook).__name__}.{name} may change {subject}, and the hook does not "
                    "set capturable = True"
                )
    return None


def _is_overridden(instance: Any, base: type, method: str) -> bool:
    function = getattr(type(instance), method)
    return function is not getattr(base, method) or _get_package(function) not in KNOWN_PACKAGES


def _get_package(definition: Any) -> str:
    return definition.__module__.partition(".")[0]
