"""The `s2anet` scope of mmengine's registries.

mmengine imports this module when a config names a type such as 's2anet.S2ANetHead'. The separate
scope prevents name collisions with mmdet and mmrotate.
"""

from mmengine import registry as root

from s2anet.compat import checkpoint_loaders, mmcv_ext, offset_rates, shared_fields

mmcv_ext.install_import_hooks()
offset_rates.patch_optim_wrapper_constructor()
shared_fields.patch_config_and_runner()
checkpoint_loaders.patch_checkpoint_loaders()


def _create_registry(parent: root.Registry, *modules: str) -> root.Registry:
    locations = [f"s2anet.{module}" for module in modules]
    return root.Registry(parent.name, parent=parent, scope="s2anet", locations=locations)


_HOOK_MODULES = "checkpoint", "console", "distillation", "divergence", "history", "step_log"
_TRANSFORM_MODULES = "loading", "geometric", "mosaic"

MODELS = _create_registry(root.MODELS, "models")
TASK_UTILS = _create_registry(root.TASK_UTILS, "models")
DATASETS = _create_registry(root.DATASETS, "datasets.scene_dataset")
TRANSFORMS = _create_registry(
    root.TRANSFORMS, *(f"datasets.transforms.{name}" for name in _TRANSFORM_MODULES)
)
HOOKS = _create_registry(root.HOOKS, *(f"engine.hooks.{name}" for name in _HOOK_MODULES))
METRICS = _create_registry(root.METRICS, "engine.metrics")
RUNNERS = _create_registry(root.RUNNERS, "engine.runner")
OPTIMIZERS = _create_registry(root.OPTIMIZERS, "engine.optimizers.muon")
PARAM_SCHEDULERS = _create_registry(root.PARAM_SCHEDULERS, "engine.optimizers.schedulers")
