"""Accessors for the objects that mmengine's runner holds inside wrappers."""

from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch.utils.data import DataLoader


def unwrap_model(model: Any) -> Any:
    """Return `model` without its distributed wrapper."""
    return model.module if is_model_wrapper(model) else model


def list_optim_wrappers(wrapper: OptimWrapper) -> list[OptimWrapper]:
    """Return one wrapper per optimizer in `wrapper`, which may be an `OptimWrapperDict`."""
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def unwrap_dataset(loader: DataLoader[Any]) -> Any:
    """Return the dataset of `loader` without wrappers such as `ClassBalancedDataset`."""
    dataset = loader.dataset
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return dataset


def set_sampler_epoch(loader: DataLoader[Any], epoch: int) -> None:
    """Set `epoch` on the sampler of `loader`, which shuffles by its seed and that number."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
