"""The detector class for s2anet's heads, and its selection when a model is built."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from mmdet.models import DetDataPreprocessor, RetinaNet, SingleStageDetector
from mmdet.structures import DetDataSample
from mmengine.registry import MODELS
from torch import Tensor

from s2anet.layers.decoding.outputs import LevelOutput
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.dense_heads.sparse import forward_sparse_head


class RotatedDetector(SingleStageDetector):
    """A single-stage detector with a `DenseHead`, and a tensor-only inference interface.

    The `forward_*` methods take preprocessed (N, 3, H, W) images. Their outputs cover every level
    of every entry in `downsample_factors`, with anchors in the pixels of those images.
    """

    @property
    def downsample_factors(self) -> list[int]:
        """The factors by which the input is downsampled for inference, starting with 1."""
        return [1]

    def predict(
        self, images: Tensor, samples: Sequence[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        if type(self.bbox_head).predict is not DenseHead.predict and self.downsample_factors == [1]:
            return super().predict(images, samples, rescale)  # calls the head's override
        levels = self.forward_last_stage(images)
        instances = self.bbox_head.predict_from_levels(levels, samples, rescale)
        return self.add_pred_to_datasample(samples, instances)

    def forward_last_stage(self, images: Tensor) -> list[LevelOutput]:
        """Return the last stage's output on each level, from which detections are decoded."""
        return [
            level
            for factor, features in self._extract_features(images)
            for level in _rescale_anchors(self.bbox_head.forward_last_stage(features), factor)
        ]

    def forward_sparse(self, images: Tensor, gate_threshold: float) -> list[list[LevelOutput]]:
        """Return `forward_last_stage` for each image, limited to cells above `gate_threshold`.

        The head and its features must meet the requirements of `forward_sparse_head`.
        """
        outputs: list[list[LevelOutput]] = [[] for _ in images]
        for factor, features in self._extract_features(images):
            for index, image_levels in enumerate(outputs):
                image_features = [level[index : index + 1] for level in features]
                levels = forward_sparse_head(self.bbox_head, image_features, gate_threshold)
                image_levels += _rescale_anchors(levels, factor)
        return outputs

    def forward_stages(self, images: Tensor) -> list[tuple[int, list[list[LevelOutput]]]]:
        """Return each downsample factor with the output of every stage on each level."""
        return [
            (factor, [_rescale_anchors(levels, factor) for levels in self.bbox_head(features)])
            for factor, features in self._extract_features(images)
        ]

    def _build_pyramid(self, images: Tensor) -> list[Tensor]:
        """Return `images` downsampled by each of `downsample_factors`."""
        return [images]

    def _extract_features(self, images: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        dtype = next(self.bbox_head.parameters()).dtype  # `images` stay float32 until downsampled
        for factor, x in zip(self.downsample_factors, self._build_pyramid(images), strict=True):
            yield factor, self.extract_feat(x if x.dtype == dtype else x.to(dtype))


def _rescale_anchors(levels: Sequence[LevelOutput], factor: int) -> list[LevelOutput]:
    """Scale the anchors of `levels` by `factor`. Deltas are relative, so they do not change."""
    if factor == 1:
        return list(levels)
    scale = levels[0].anchors.new_tensor([factor] * 4 + [1])
    return [level._replace(anchors=level.anchors * scale) for level in levels]


def adapt_model_config(model: Any) -> Any:
    """Return a shallow copy of a model config that names s2anet's detector and preprocessor.

    Configs and checkpoints name mmdet's classes, and their text must not change, so the classes
    are substituted when the model is built. Call this in the scope in which it will be built.

    Args:
        model: The `model` section of a config. Any other value is returned unchanged.

    Returns:
        A config in which `DetDataPreprocessor` is `NonBlockingPreprocessor`, and a
        `SingleStageDetector` with a `DenseHead` is a `RotatedDetector`.
    """
    if not isinstance(model, Mapping):
        return model
    model, scope = dict(model), model.get("_scope_")
    if "module" in model:  # a test-time augmentation wrapper
        model["module"] = adapt_model_config(model["module"])
    if _get_type(preprocessor := model.get("data_preprocessor"), scope) is DetDataPreprocessor:
        model["data_preprocessor"] = {**preprocessor, "type": NonBlockingPreprocessor}
    has_dense_head = issubclass(_get_type(model.get("bbox_head"), scope), DenseHead)
    if has_dense_head and issubclass(detector_type := _get_type(model, scope), SingleStageDetector):
        model["type"] = _derive_rotated_detector(detector_type)
    return model


def _get_type(config: Any, parent_scope: str | None) -> type:
    """Return the class that `config` names, or `object` if it names none."""
    if not isinstance(config, Mapping):
        return object
    if isinstance(module_type := config.get("type"), str):
        with MODELS.switch_scope_and_registry(config.get("_scope_", parent_scope)) as registry:
            module_type = registry.get(module_type)
    return module_type if isinstance(module_type, type) else object


@cache
def _derive_rotated_detector(detector_type: type) -> type:
    """Return a `RotatedDetector` class that behaves as `detector_type` does."""
    if issubclass(detector_type, RotatedDetector):
        return detector_type
    if detector_type in (SingleStageDetector, RetinaNet):  # RetinaNet overrides no behavior
        return RotatedDetector
    # The subclass comes first in the method resolution order, so its overrides apply.
    bases = detector_type, RotatedDetector
    return type(detector_type.__name__, bases, {"__module__": detector_type.__module__})
