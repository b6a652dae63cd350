"""Knowledge distillation from a teacher's feature pyramid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from s2anet.engine.checkpoints.model_loading import load_inference_model, optimize_inference_model
from s2anet.engine.config.testing import build_test_config
from s2anet.engine.runner_state import unwrap_model
from s2anet.errors import UserError
from s2anet.models.data_preprocessor import NonBlockingPreprocessor
from s2anet.models.dense_heads.dense_head import DenseHead
from s2anet.models.losses.distillation import imitation_loss
from s2anet.registry import HOOKS


@HOOKS.register_module()
class DistillationHook(Hook):
    """Hook that adds `loss_teacher`, which trains the feature pyramid to imitate a teacher's.

    The teacher runs on each training batch. It is not part of the model, so the student's
    checkpoints do not depend on it.

    Args:
        teacher: Path or name of a checkpoint with one of s2anet's heads. Its backbone, channel
            counts and classes may differ from the student's.
        loss_weight: Weight of the imitation loss, whose unweighted value is in [0, 1].
        config: The teacher's config file. Required only if the teacher uses custom code.
    """

    def __init__(self, teacher: str, loss_weight: float = 15, config: str | None = None) -> None:
        if not loss_weight >= 0:
            raise UserError(f"the teacher's loss_weight must be at least 0, got {loss_weight}")
        self.path, self.loss_weight, self.config = teacher, loss_weight, config
        self._teacher: Any = None
        self._student_features: Sequence[Tensor] = ()  # held from the head's call until the loss

    def load_teacher(self, runner: Runner) -> None:
        """Load the teacher and validate it against the model of `runner`.

        s2anet's runner calls this before it prepares tiles, so that errors are reported early.
        """
        student, path = unwrap_model(runner.model), Path(self.path).expanduser()
        if not isinstance(getattr(student, "bbox_head", None), DenseHead):
            raise UserError("distillation requires a model with one of s2anet's heads")
        if path.suffix.lower() in (".onnx", ".xml", ".pt2"):
            raise UserError(f"the teacher {self.path} is an exported model; pass its checkpoint")
        if path.parent.resolve() == Path(runner.work_dir).resolve():
            raise UserError(f"the run would overwrite its teacher, {self.path}; change --work-dir")
        with torch.random.fork_rng(devices=[]):  # leave the student's initialization unchanged
            cfg, checkpoint = build_test_config(self.path, self.config, {})
            teacher, _ = load_inference_model(cfg, checkpoint, next(student.parameters()).device)
        optimize_inference_model(teacher)
        strides, teacher_strides = (x.bbox_head.anchors.strides for x in (student, teacher))
        common_strides = [stride for stride in strides if stride in teacher_strides]
        self._level_pairs = [(strides.index(s), teacher_strides.index(s)) for s in common_strides]
        if not self._level_pairs:
            raise UserError(
                f"the teacher {self.path} has strides {teacher_strides}, none of them in {strides}"
            )
        self._teacher = teacher

    def before_train(self, runner: Runner) -> None:
        if self._teacher is None:
            self.load_teacher(runner)
        student = unwrap_model(runner.model)
        self._handles = (
            student.bbox_head.register_forward_pre_hook(self._store_features),
            student.register_forward_hook(self._add_loss, with_kwargs=True),
        )

    def after_train(self, runner: Runner) -> None:
        for handle in self._handles:
            handle.remove()

    def _store_features(self, head: DenseHead, args: tuple[Sequence[Tensor]]) -> None:
        (self._student_features,) = args

    def _add_loss(self, student: Any, args: Any, batch: dict[str, Any], losses: Any) -> None:
        student_features, self._student_features = self._student_features, ()
        if batch.get("mode") != "loss":
            return
        # The teacher may use another normalization and channel order, and more padding.
        preprocessor = NonBlockingPreprocessor.from_preprocessor(student.data_preprocessor)
        teacher_features = self._extract_teacher_features(preprocessor.restore_rgb(batch["inputs"]))
        features = [student_features[level] for level, _ in self._level_pairs]
        targets = [
            teacher_features[level][..., : x.shape[2], : x.shape[3]]
            for x, (_, level) in zip(features, self._level_pairs, strict=True)
        ]
        losses["loss_teacher"] = self.loss_weight * imitation_loss(features, targets)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # the CPU inference kernels require float32
    def _extract_teacher_features(self, rgb: Tensor) -> Sequence[Tensor]:
        return self._teacher.extract_feat(self._teacher.data_preprocessor.preprocess_rgb(rgb))
