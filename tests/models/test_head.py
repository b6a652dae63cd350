"""Tests of S2ANetHead and its stages."""

import math

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from s2anet.engine import load_config
from s2anet.errors import UserError
from s2anet.layers.decoding.outputs import LevelOutput, join_levels
from s2anet.models.losses.score_losses import ClassWeights
from s2anet.models.task_modules.targets import PaddedTargets
from tests.models.head_inputs import STRIDES, build_small_head, make_features, make_sample
from tests.support.oracles import compute_exact_iou

PLUS_STAGES = {
    name: load_config("s2anet_r50_fpn_plus-1x_dota").model.bbox_head[name]
    for name in ("fam", "odm")
}
TASK_ALIGNED_STAGES = dict(
    fam=dict(
        coder=dict(type="s2anet.DirectionCoder"), loss_extra=dict(type="s2anet.RotatedIoULoss")
    ),
    odm={**PLUS_STAGES["odm"], "assigner": dict(type="s2anet.TaskAlignedAssigner")},
)
# Tracing time grows with the number of layer calls.
TWO_LEVELS = dict(anchors=dict(strides=STRIDES[:2]), stacked_convs=1)
BOX_LOSSES = "mmdet.SmoothL1Loss", "s2anet.RotatedIoULoss", "s2anet.KLDLoss"


def test_r50_model_matches_authors_parameter_count_and_init():
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(load_config("s2anet_r50_fpn_1x_dota").model)
    assert sum(parameter.numel() for parameter in model.parameters()) == 36_425_064
    model.bbox_head.init_weights()
    for name, parameter in model.bbox_head.named_parameters():
        if name.endswith("weight"):
            assert parameter.std().item() == pytest.approx(0.01, rel=0.1), name
        else:
            prior = -math.log(99) if "classify.output" in name else 0
            assert_close(parameter, torch.full_like(parameter, prior))


def test_head_losses_match_loop_over_anchors():
    head = build_small_head()
    features = make_features(2)
    samples = [make_sample(3, (64, 96)), make_sample(0)]
    losses = head.loss(features, samples)
    for name, levels in zip(("fam", "odm"), head(features), strict=True):
        stage, focal, smooth, count = getattr(head, name), 0, 0, 0
        for n, sample in enumerate(samples):
            height, width = sample.pad_shape
            anchors, deltas, logits = (
                torch.cat(
                    [
                        values[n, : math.ceil(height / s), : math.ceil(width / s)].flatten(0, 1)
                        for values, s in zip(field, STRIDES, strict=True)
                    ]
                )
                for field in zip(*levels, strict=True)
            )
            gt_instances = sample.gt_instances
            gt_inds = stage.assigner.assign(
                anchors, gt_instances.bboxes, torch.ones(len(anchors)) > 0
            )
            count += max(1, (gt_inds > 0).sum().item())
            for k, gt_index in enumerate(gt_inds.tolist()):
                for c, p in enumerate(logits[k].sigmoid().tolist() if gt_index >= 0 else ()):
                    is_positive = gt_index > 0 and gt_instances.labels[gt_index - 1] == c
                    p_t, alpha = (p, 0.25) if is_positive else (1 - p, 0.75)
                    focal -= alpha * (1 - p_t) ** 2 * math.log(p_t)
                if gt_index > 0:
                    target = stage.coder.encode(anchors[k], gt_instances.bboxes[gt_index - 1])
                    errors = (deltas[k] - target).abs().tolist()
                    smooth += sum(4.5 * e * e if e < 1 / 9 else e - 1 / 18 for e in errors)
        assert losses[f"loss_{name}_cls"].item() == pytest.approx(focal / count, rel=1e-4)
        assert losses[f"loss_{name}_bbox"].item() == pytest.approx(smooth / count, rel=1e-4)


def test_quality_focal_loss_matches_loop_without_box_gradient():
    head, sample = build_small_head(odm=PLUS_STAGES["odm"]), make_sample(4)
    levels = head(make_features(1))[1]
    anchors, deltas, logits = (values[0] for values in join_levels(levels))
    gt_instances, valid = sample.gt_instances, torch.ones(len(anchors)) > 0
    gt_inds = head.odm.assigner.assign(anchors, gt_instances.bboxes, valid).tolist()
    boxes, total = head.odm.coder.decode(anchors, deltas).detach(), 0
    for box, gt_index, scores in zip(boxes, gt_inds, logits.sigmoid().tolist(), strict=True):
        for c, p in enumerate(scores if gt_index >= 0 else ()):
            is_positive = gt_index > 0 and gt_instances.labels[gt_index - 1] == c
            y = compute_exact_iou(box, gt_instances.bboxes[gt_index - 1]) if is_positive else 0
            total -= (y - p) ** 2 * (y * math.log(p) + (1 - y) * math.log(1 - p))
    loss, _ = head.odm.loss(levels, PaddedTargets.from_samples([sample]), valid[None])
    assert loss.item() == pytest.approx(total / sum(gt_index > 0 for gt_index in gt_inds), rel=1e-4)
    loss.backward()
    assert head.odm.regress.output.weight.grad is None


@pytest.mark.parametrize("options", [{}, PLUS_STAGES], ids=["paper", "plus"])
def test_head_loss_without_objects_gives_finite_gradients(options):
    head = build_small_head(**options)
    losses = head.loss(make_features(2), [make_sample(0), make_sample(0)])
    sum(losses.values()).backward()
    assert losses["loss_odm_bbox"] == 0 and losses["loss_odm_cls"] > 0
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_odm_loss_gives_fam_no_gradient():
    head = build_small_head()
    losses = head.loss(make_features(1), [make_sample(4)])
    (losses["loss_odm_cls"] + losses["loss_odm_bbox"]).backward()
    assert all(parameter.grad is None for parameter in head.fam.parameters())
    assert head.align_convs[0].weight.grad.any()


@torch.no_grad()
def test_predict_batch_equals_single_image():
    head, features = build_small_head(test_cfg=dict(score_thr=0.005)).double(), make_features(2)
    features = [level.double() for level in features]
    batched = head.predict(features, [make_sample(0), make_sample(0)])[1]
    (single,) = head.predict([level[1:] for level in features], [make_sample(0)])
    assert len(single) > 10
    assert_close(batched.to_dict(), single.to_dict())


def test_head_under_autocast_outputs_float32():
    head = build_small_head()
    with torch.autocast("cpu", torch.bfloat16):
        _, odm = head(make_features(1))
        losses = head.loss(make_features(1), [make_sample(2)])
    assert {value.dtype for value in (*odm[0], *losses.values())} == {torch.float32}


def test_head_unsupported_config_raises():
    with pytest.raises(UserError, match="min_bbox_size is not a setting"):
        build_small_head(test_cfg=dict(min_bbox_size=0))
    with pytest.raises(UserError, match="train_cfg"):
        build_small_head(train_cfg=dict(assigner={}))
    with pytest.raises(UserError, match="periodic_angle"):
        build_small_head(fam=dict(PLUS_STAGES["fam"], periodic_angle=True))
    with pytest.raises(UserError, match="has 4 levels"):
        build_small_head()(make_features(1)[:4])


@pytest.mark.parametrize(
    ("periodic", "error"), [(False, 1 - 0.04 / math.pi), (True, 0.04 / math.pi)]
)
def test_periodic_angle_loss_wraps_at_range_end(periodic, error):
    stage = build_small_head(
        fam=dict(periodic_angle=periodic, loss_bbox=dict(type="mmdet.L1Loss"))
    ).fam
    anchor = torch.tensor([[0.0, 0, 32, 32, 0]])
    pred_box, gt_box = (torch.tensor([[0, 0, 40, 10, -math.pi / 4 + d]]) for d in (0.02, -0.02))
    fields = anchor, stage.coder.encode(anchor, pred_box), torch.zeros(1, 3)
    level = LevelOutput(*(field[None, None] for field in fields))
    targets = PaddedTargets(gt_box[None], torch.tensor([[0]]), None, torch.tensor([[32, 32]]))
    _, loss = stage.loss([level], targets, torch.tensor([[True]]))
    assert loss.item() == pytest.approx(error, abs=1e-5)


def test_head_forward_compiles_to_one_graph_for_all_sizes():
    head = build_small_head(**TWO_LEVELS)
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend="eager")
    for stance, size in (("default", (2, 288, 400)), ("fail_on_recompile", (3, 420, 330))):
        features = make_features(*size)[:2]
        with torch.compiler.set_stance(stance):
            assert_close(compiled(features), head(features))


@pytest.mark.parametrize(
    "options",
    [
        PLUS_STAGES,
        TASK_ALIGNED_STAGES,
        *(dict(odm=dict(loss_bbox=dict(type=loss))) for loss in BOX_LOSSES),
    ],
)
def test_head_loss_has_no_host_sync_and_constant_operator_count(options):
    """A fake tensor has no values, so any read that would synchronize with a GPU raises."""

    class OperatorCounter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    head, calls = build_small_head(**TWO_LEVELS, **options), set()
    for object_count in (2, 300):
        features, samples = make_features(2)[:2], [make_sample(object_count), make_sample(0)]
        samples[0].ignored_instances = make_sample(object_count).gt_instances
        with FakeTensorMode(allow_non_fake_inputs=True) as fake, OperatorCounter() as counter:
            losses = head.loss([fake.from_tensor(level) for level in features], samples)
            with pytest.raises(RuntimeError):
                float(losses["loss_odm_bbox"].detach())
        calls.add(counter.calls)
    assert len(calls) == 1


def test_ignored_object_masks_only_its_class_inside_its_box():
    head, samples = build_small_head(**TASK_ALIGNED_STAGES), [make_sample(0)]
    box = torch.tensor([[40.0, 24, 48, 16, 0]])
    samples[0].ignored_instances = InstanceData(bboxes=box, labels=torch.tensor([1]))
    outputs = []
    head.odm.classify.register_forward_hook(lambda module, x, logits: outputs.append(logits))
    loss = head.loss(make_features(1), samples)["loss_odm_cls"]
    has_zero_grad = torch.autograd.grad(loss, outputs[0])[0][0] == 0
    expected = torch.zeros_like(has_zero_grad)
    expected[2:4, 2:8, 1] = True
    assert torch.equal(has_zero_grad, expected)


def test_loss_extra_is_added_to_loss_bbox():
    features, samples, losses = make_features(1), [make_sample(5)], []
    delta_loss, iou_loss = dict(type="mmdet.L1Loss"), dict(type="s2anet.RotatedIoULoss")
    for fam in (
        dict(loss_bbox=delta_loss),
        dict(loss_bbox=iou_loss),
        dict(loss_bbox=delta_loss, loss_extra=iou_loss),
    ):
        torch.manual_seed(0)
        losses.append(build_small_head(fam=fam).loss(features, samples)["loss_fam_bbox"])
    assert min(losses) > 0
    assert_close(losses[0] + losses[1], losses[2])


def test_class_weights_follow_fraction_of_positives():
    weights, one_hot = ClassWeights(3, 0.5), torch.zeros(1, 20, 3, dtype=torch.bool)
    one_hot[0, :16, 0] = one_hot[0, 16:, 1] = True
    weights.counts[:] = torch.tensor([16, 4, 0])
    assert_close(weights(one_hot), torch.tensor([0.8, 0.2, 0.02]) ** -0.5 / (0.8**0.5 + 0.2**0.5))


def test_negligible_balance_leaves_losses_unchanged():
    features, samples, losses = make_features(1), [make_sample(6)], []
    for balance in (0, 1e-9):
        torch.manual_seed(0)
        head = build_small_head(
            **{name: dict(stage, balance=balance) for name, stage in TASK_ALIGNED_STAGES.items()}
        )
        losses.append(head.loss(features, samples))
    assert_close(*losses)
