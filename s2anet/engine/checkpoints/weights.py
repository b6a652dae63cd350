"""Loads a checkpoint's weights into a model.

A layer left at its random initialization would look like a poorly trained detector, so every weight
must match. Mismatches are reported under the names that the file uses.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.converters.key_layouts import UNUSED_KEY_PATTERN
from s2anet.errors import UserError
from s2anet.layers.decoding import heading_coder
from s2anet.utils.console import format_count, format_name_list

StateDict = dict[str, Tensor]

HEADING_HEAD_PREFIX = "bbox_head.front_probe."  # only a model with a heading has this layer


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load `checkpoint` into `model`, and raise `UserError` for any mismatched weight."""
    _raise_on_mismatch(_load_state_dict(model, checkpoint, {}), checkpoint)


def load_weights_for_training(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load like `load_weights`, but let only one of `model` and `checkpoint` have a heading."""
    _load_adapting_heading(model, checkpoint, {})


def load_matching_weights(model: nn.Module, checkpoint: Checkpoint) -> str:
    """Load the weights of `checkpoint` that match `model`, as mmdet does, and report the rest."""
    if mismatches := _load_state_dict(model, checkpoint, {}):
        return f"{mismatches}. Those are reinitialized or unused."
    return "All weights match."


def load_weights_for_classes(model: Any, checkpoint: Checkpoint, classes: Sequence[str]) -> str:
    """Load `checkpoint` into a `model` that detects `classes`, matching the classes by name.

    Returns:
        A message that names the reinitialized layers.
    """
    state_dict = model.state_dict()
    layers = [f"bbox_head.{name}" for name in model.bbox_head.get_classifier_layers()]
    common_classes = [name for name in classes if name in checkpoint.classes]
    source_indices = [checkpoint.classes.index(name) for name in common_classes]
    target_indices = [classes.index(name) for name in common_classes]
    overrides = {}
    for key in (f"{layer}.{name}" for layer in layers for name in ("weight", "bias")):
        source = checkpoint.weights.get(checkpoint.get_source_key(key))
        overrides[key] = state_dict[key].clone()
        target = overrides[key].unflatten(0, (-1, len(classes)))  # (anchors, classes, ...)
        if common_classes and source is not None:
            if source.shape != (len(target) * len(checkpoint.classes), *target.shape[2:]):
                del overrides[key]  # so that the shape mismatch is reported
                continue
            source = source.unflatten(0, (len(target), -1))
            target[:, target_indices] = source[:, source_indices].to(target)
    _load_adapting_heading(model, checkpoint, overrides)
    if len(common_classes) == len(classes):
        return "No layer is reinitialized: the checkpoint has all of these classes."
    exception = f", except for the weights of {format_name_list(common_classes, 30)}"
    return f"Reinitialized: {', '.join(layers)}{exception if common_classes else ''}."


def _load_adapting_heading(model: Any, checkpoint: Checkpoint, overrides: StateDict) -> None:
    optional: tuple[str, ...] = ()
    if bool(model.bbox_head.last_stage.heading_weight) != bool(checkpoint.card.heading):
        overrides = overrides | _adapt_regression_weights(model, checkpoint)
        optional = (HEADING_HEAD_PREFIX,)
    _raise_on_mismatch(_load_state_dict(model, checkpoint, overrides, optional), checkpoint)


def _adapt_regression_weights(model: Any, checkpoint: Checkpoint) -> StateDict:
    """Return the last regression layer's weights with the heading outputs added or removed.

    Added outputs keep the initialization that they have in `model`.
    """
    stage, overrides = model.bbox_head.last_stage, {}
    layer = next(name for name, module in model.named_modules() if module is stage.regress.output)
    delta_count = stage.num_deltas
    source_count = delta_count + (0 if stage.heading_weight else heading_coder.NUM_HEADING_OUTPUTS)
    for name, initial_value in stage.regress.output.state_dict().items():
        source = checkpoint.weights.get(checkpoint.get_source_key(key := f"{layer}.{name}"))
        target = initial_value.clone().unflatten(0, (stage.regress.per_cell, -1))
        if source is not None and source.shape == (len(target) * source_count, *target.shape[2:]):
            target[:, :delta_count] = source.unflatten(0, (len(target), -1))[:, :delta_count]
            overrides[key] = target.flatten(0, 1)
    return overrides


def _load_state_dict(
    model: nn.Module, checkpoint: Checkpoint, overrides: StateDict, optional: tuple[str, ...] = ()
) -> str:
    """Load `checkpoint` into `model`, and return a description of the mismatches, or "".

    `overrides` replace the checkpoint's tensors. A key with one of the `optional` prefixes may be
    absent from either side. Each layer decides which keys are missing, so a deformable pack
    accepts the weights of a plain convolution.
    """
    if nan_keys := [name for name, value in checkpoint.weights.items() if value.isnan().any()]:
        names = format_name_list(nan_keys, 3)
        raise UserError(f"{checkpoint.path} is from a run that diverged: NaN in {names}")
    expected, shape_mismatches = model.state_dict(), {}
    model_keys = {checkpoint.get_source_key(key): key for key in expected}
    weights: Any = OrderedDict()
    weights._metadata = getattr(checkpoint.weights, "_metadata", None)  # the modules' versions
    for source_key, value in checkpoint.weights.items():
        key = model_keys.get(source_key, source_key)
        if value.dim() == 5 and key.endswith("or_conv.weight"):  # has one input orientation
            value = value.squeeze(2)
        value = overrides.get(key, value)
        if key in expected and value.shape != expected[key].shape:
            expected_shape = tuple(expected[key].shape)
            shape_mismatches[key] = f"{source_key} {tuple(value.shape)} instead of {expected_shape}"
        elif not (checkpoint.layout and UNUSED_KEY_PATTERN.search(source_key)):
            weights[key] = value
    missing, unexpected = (
        [key for key in keys if not key.startswith(optional)]
        for keys in model.load_state_dict(weights, strict=False)
    )
    mismatches = {
        "missing": [checkpoint.get_source_key(k) for k in missing if k not in shape_mismatches],
        "unexpected": unexpected,
        "of another shape": list(shape_mismatches.values()),
    }
    return "; ".join(
        f"{format_count(len(keys), 'weight')} {category}: {format_name_list(keys, 4)}"
        for category, keys in mismatches.items()
        if keys
    )


def _raise_on_mismatch(mismatches: str, checkpoint: Checkpoint) -> None:
    if mismatches:
        raise UserError(f"{checkpoint.path} does not match the model. {mismatches}")
