"""The fixed-shape step matches mmengine's `train_step`, both eagerly and when replayed."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.hooks import Hook
from torch.testing import assert_close

from s2anet.datasets.loaders.batches import collate_tensors
from s2anet.engine import Runner, load_config
from s2anet.engine.config.training import TrainingFlags, build_train_config
from s2anet.engine.step import static_step
from s2anet.engine.step.losses import compute_losses
from s2anet.engine.step.trace import OperatorTrace
from s2anet.errors import UserError
from s2anet.models import S2ANetHead
from tests.engine.recording import Recorder, get_weights
from tests.engine.settings import ADAMW, AMP, FLOAT16, MOSAIC, SGD, SMALL_MODEL, STATIC
from tests.support.engine_fixtures import skip_config_formatting
from tests.support.marks import GPU

pytestmark = pytest.mark.usefixtures("fast_runs")

THREE_EPOCHS = {"train_cfg.max_epochs": 3}  # 12 steps, of which the last 9 are replayed
SMALL_RESNET = {"depth": 18, "base_channels": 16, "init_cfg": None}


@pytest.fixture
def make_runner(make_runner):
    """`make_runner` with fewer layers on a CPU, where tracing costs Python time per operator."""

    def build_runner(options, *args):
        return make_runner((SMALL_MODEL if get_device() == "cpu" else {}) | options, *args)

    return build_runner


def train_and_record(make_runner, options, run_name, without=("history", "checkpoint", "val")):
    runner, recorder = make_runner(options, without, run_name), Recorder()
    runner.register_hook(recorder)
    runner.train()
    recorder.change = get_weights(runner) - recorder.initial_weights
    return runner, recorder


def assert_similar(actual, expected, tolerance):
    assert (actual - expected).norm() < tolerance * expected.norm()


def build_real_runner(shared, tmp_path, config, options=()):
    settings = {
        "data_root": str(shared / "data/dota512"),
        "work_dir": str(tmp_path),
        **dict(options),
    }
    cfg = load_config(config, settings | {"train_dataloader.dataset.indices": 24})
    if cfg.model.backbone.type == "ResNet":
        cfg.model.backbone |= SMALL_RESNET
        cfg.model.neck |= {"in_channels": [16, 32, 64, 128], "out_channels": 16}
        cfg.model.bbox_head |= {"in_channels": 16, "feat_channels": 16, "hidden_std": 0.1}
        cfg.model.bbox_head.stacked_convs = 1
    cfg.model.backbone.init_cfg = None
    return Runner.from_cfg(skip_config_formatting(cfg))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("s2anet_nano", {}),
        ("s2anet_nano", {"heading": True}),
        ("s2anet_r50_fpn_1x_dota", {}),
        ("cascade-s2anet-2s_r50_fpn_1x_dota", {}),
        ("rotated-retinanet_r50_fpn_1x_dota", {}),
    ],
)
def test_padded_batch_of_real_tiles_gives_per_image_losses_and_gradients(
    shared, tmp_path, monkeypatch, config, options
):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    runner = build_real_runner(shared, tmp_path, config, options)
    np.random.seed(0)
    items = [runner.train_dataloader.dataset[index] for index in (0, 7, 19)]
    items[1]["inputs"] = items[1]["inputs"][:, :300, :390]  # so that the batch needs padding
    model, per_image_model = runner.model, copy.deepcopy(runner.model)

    tensors = collate_tensors(copy.deepcopy(items), 32).tensors
    assert (tensors.targets.labels >= 0).sum() > 20
    actual = compute_losses(model, tensors._replace(targets=tensors.targets.pad_to(1024)))
    monkeypatch.setattr("s2anet.models.dense_heads.stage.Stage.assigns_batches", False)
    data = per_image_model.data_preprocessor(pseudo_collate(items), True)
    expected = per_image_model(**data, mode="loss")
    assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(sum(losses.values()), [w for w in net.parameters() if w.requires_grad])
        for losses, net in ((actual, model), (expected, per_image_model))
    ]
    assert_close(*gradients)


@pytest.mark.parametrize(
    "options",
    [
        {},
        SGD,
        ADAMW | {"optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": 0.1},
        SGD | {"optim_wrapper.accumulative_counts": 5},
        {"optim_wrapper.optimizer": {"_delete_": True, "type": "Adagrad", "lr": 1e-4}},
        SGD | {"custom_hooks": [{"type": "EMAHook", "momentum": 0.3}]},
    ],
    ids=["muon", "sgd", "adamw", "accumulation", "adagrad", "ema"],
)
def test_static_step_matches_mmengine_step(make_runner, graph_device, options):
    options = (
        THREE_EPOCHS | options | {"param_scheduler": [{"type": "s2anet.ProgressLR", "warmup": 0.3}]}
    )
    options |= {} if "optim_wrapper.optimizer" in options else {"optim_wrapper.optimizer.lr": 1e-4}
    eager_runner, expected = train_and_record(make_runner, options | {"static_step": False}, "a")
    runner, actual = train_and_record(make_runner, options | STATIC, "b")
    assert eager_runner.step_hook is None and runner.step_hook.step.graphs.is_verified
    assert actual.is_replayed
    assert_close(torch.stack(actual.losses), torch.stack(expected.losses), rtol=0.02, atol=0)
    assert_similar(actual.change, expected.change, 0.05)
    norms = (
        run.message_hub.get_scalar("train/grad_norm").data[0] for run in (runner, eager_runner)
    )
    np.testing.assert_allclose(*norms, rtol=0.1)


def test_static_step_with_distillation_matches_mmengine_step(
    make_runner, teacher, graph_device, monkeypatch
):
    monkeypatch.setattr("s2anet.ops.cpu.winograd.has_cpu_kernels", lambda x: False)  # as on a GPU
    hook = {"type": "s2anet.DistillationHook", "teacher": str(teacher)}
    options = THREE_EPOCHS | SGD | {"default_hooks.distillation": hook}
    _, expected = train_and_record(make_runner, options | {"static_step": False}, "a")
    runner, actual = train_and_record(make_runner, options | STATIC, "b")
    assert actual.is_replayed and "train/loss_teacher" in (runner.message_hub.log_scalars)
    assert_similar(actual.change, expected.change, 0.05)


@pytest.mark.parametrize("options", [{}, ADAMW, MOSAIC], ids=["muon", "adamw", "mosaic"])
def test_resumed_run_matches_uninterrupted_run(make_runner, tmp_path, graph_device, options):
    options = STATIC | THREE_EPOCHS | {"optim_wrapper.optimizer.lr": 1e-4} | options
    checkpoint_options = {"default_hooks.checkpoint.max_keep_ckpts": 3}
    _, recorder = train_and_record(
        make_runner, options | checkpoint_options, "a", ("history", "val")
    )
    resume_options = {"resume": True, "load_from": str(tmp_path / "a/epoch_1.pth")}
    resumed, _ = train_and_record(make_runner, options | resume_options, "b")
    change = get_weights(resumed) - recorder.initial_weights
    assert_similar(change, recorder.change, 1e-6 if graph_device == "cpu" else 0.05)
    groups = torch.load(tmp_path / "a/last.pth")["optimizer"]["param_groups"]
    assert {type(group["lr"]) for group in groups} == {float}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(options, marks=GPU, id=name)
        for name, options in {
            "muon-bfloat16": AMP,
            "muon-float16": FLOAT16,
            "sgd-float16": SGD | FLOAT16,
            "adamw-float16": ADAMW | FLOAT16,
        }.items()
    ],
)
def test_mixed_precision_is_replayed_and_matches_mmengine_step(make_runner, options):
    options = {"train_cfg.max_epochs": 6, "optim_wrapper.optimizer.lr": 1e-4} | options
    _, expected = train_and_record(make_runner, options | {"static_step": False}, "a")
    runner, actual = train_and_record(make_runner, options, "b")
    assert actual.is_replayed and runner.step_hook.step.update.graphs.is_enabled
    assert_similar(actual.change, expected.change, 0.3)


@pytest.mark.parametrize("options", [{}, SGD, ADAMW], ids=["muon", "sgd", "adamw"])
@pytest.mark.parametrize("pipeline", [{}, MOSAIC], ids=["workers", "mosaic"])
def test_steps_with_other_data_and_rates_run_identical_operators(
    make_runner, monkeypatch, run_device, options, pipeline
):
    traces, arguments = [], []

    def run_traced(cache, function, inputs, key=None):
        arguments.append(inputs)
        with OperatorTrace() as trace:
            result = function(inputs)
        traces.append(trace)
        return result

    monkeypatch.setattr("s2anet.engine.step.graphs.GraphCache.run", run_traced)
    make_runner(STATIC | options | pipeline).train()
    assert not torch.equal(arguments[2].targets.boxes, arguments[4].targets.boxes)
    assert not torch.equal(arguments[3], arguments[5])  # the learning rates
    for first, second in (traces[2], traces[4]), (traces[3], traces[5]):
        assert len(first.calls) > 10 and first.calls == second.calls
        assert first.obstacle is second.obstacle is None


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("s2anet_nano", {"heading": True}),
        ("s2anet_r50_fpn_1x_dota", {}),
        ("rotated-retinanet_r50_fpn_1x_dota", {}),
    ],
)
def test_losses_compile_to_one_graph_for_every_capacity(
    shared, tmp_path, run_device, config, options
):
    options = STATIC | options | {"train_dataloader.batch_size": 2}
    runner = build_real_runner(shared, tmp_path, config, options)
    batch, model = next(iter(runner.train_dataloader)), runner.model
    tensors = batch.tensors.apply(lambda tensor: tensor.to(run_device))
    step = static_step.StaticStep(model, runner.optim_wrapper, print)
    torch.compiler.reset()
    step.compile(fullgraph=True, backend="aot_eager")
    for stance, capacity in ("default", 1024), ("fail_on_recompile", 4096):
        padded = tensors._replace(targets=tensors.targets.pad_to(capacity))
        expected = compute_losses(copy.deepcopy(model), padded, batch.renderer)
        with torch.compiler.set_stance(stance):
            actual = step._compute_compiled_losses(batch.renderer, padded)
        sum(actual.values()).backward()
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_compile_setting_compiles_step_and_failure_falls_back(make_runner, run_device, capsys):
    graph_counts = []

    def count_graphs(graph, inputs):
        graph_counts.append(1)
        return graph

    def raise_error(graph, inputs):
        raise OSError("no compiler")

    changes = []
    for backend in count_graphs, raise_error:
        torch.compiler.reset()
        torch._dynamo.register_backend(backend, name := f"{backend.__name__}_{run_device}")
        options = STATIC | SGD | THREE_EPOCHS | {"compile": {"backend": name}}
        changes.append(train_and_record(make_runner, options, name)[1].change)
    assert len(graph_counts) == 1
    assert capsys.readouterr().out.count("The step is not compiled") == 1
    assert_similar(*changes, 0.02)


def test_capacity_grows_and_drops_no_object(make_runner, monkeypatch, graph_device):
    monkeypatch.setattr(static_step, "MIN_CAPACITY", 1)
    monkeypatch.setattr(static_step, "CAPACITY_GROWTH", 2)
    runner, actual = train_and_record(make_runner, STATIC | SGD | THREE_EPOCHS | MOSAIC, "a")
    assert runner.step_hook.step.capacity >= 4
    monkeypatch.setattr(static_step, "MIN_CAPACITY", 256)
    _, expected = train_and_record(make_runner, STATIC | SGD | THREE_EPOCHS | MOSAIC, "b")
    assert_close(torch.stack(actual.losses), torch.stack(expected.losses), rtol=0.01, atol=0)


def limit_batch_size(monkeypatch, max_size):
    forward = S2ANetHead.forward

    def forward_within_limit(head, features):
        if len(features[0]) > max_size:
            raise torch.OutOfMemoryError("CUDA out of memory. GPU 0 is full")
        return forward(head, features)

    monkeypatch.setattr(S2ANetHead, "forward", forward_within_limit)


def test_out_of_memory_halves_batch_and_sums_gradients(
    make_runner, monkeypatch, capsys, graph_device
):
    options = STATIC | SGD | THREE_EPOCHS | {"param_scheduler": None, "auto_scale_lr.enable": False}
    accumulation_options = {
        "train_dataloader.batch_size": 2,
        "optim_wrapper.accumulative_counts": 4,
    }
    _, expected = train_and_record(make_runner, options | accumulation_options, "a")
    limit_batch_size(monkeypatch, 2)
    _, actual = train_and_record(make_runner, options | {"train_dataloader.batch_size": 8}, "b")
    output = capsys.readouterr().out
    assert "with 8 images at once. Continuing with 4" in output and "Continuing with 2" in output
    assert_close(actual.losses[0], sum(expected.losses[:4]) / 4)
    assert_similar(actual.change, expected.change, 0.02)


def test_out_of_memory_with_one_image_raises_user_error(make_runner, monkeypatch):
    limit_batch_size(monkeypatch, 0)
    with pytest.raises(UserError, match="one image does not fit"):
        make_runner(STATIC).train()


@pytest.mark.parametrize("pipeline", [{}, MOSAIC], ids=["workers", "mosaic"])
def test_divergence_stops_run_and_names_images(make_runner, ships, graph_device, pipeline):
    class InjectNanHook(Hook):
        capturable = True

        @torch.no_grad()
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            if runner.iter + 1 == 6:
                runner.model.bbox_head.odm.classify.output.bias.fill_(torch.nan)

    runner = make_runner(STATIC | THREE_EPOCHS | pipeline)
    runner.register_hook(InjectNanHook())
    with pytest.raises(UserError, match=r"nan at step 7 \(loss_odm_cls\)") as raised:
        runner.train()
    assert str(ships / "train/images") in str(raised.value)


def test_validation_in_batches_gives_same_detections(make_runner, run_device):
    detections = []
    for is_static in False, True:
        options = {"static_step": is_static, "model.test_cfg.score_thr": 0.005}
        runner = make_runner(options, ("history", "checkpoint"), str(is_static))
        assert len(runner.val_dataloader) == (1 if is_static else 2)
        with torch.no_grad():
            batches = map(runner.model.eval().val_step, runner.val_dataloader)
            detections.append([x.pred_instances.scores for batch in batches for x in batch])
    assert len(detections[0][0]) > 0
    assert_close(*detections)


def test_cached_anchors_equal_rebuilt_anchors():
    head = MODELS.build({"type": "s2anet.RotatedRetinaHead", "in_channels": 8, "feat_channels": 8})
    with torch.inference_mode():
        first = head.anchors.on_level(1, torch.zeros(1, 8, 7, 13))
    for features in torch.zeros(1, 8, 5, 9), torch.zeros(1, 8, 8, 16):
        anchors = head.anchors.on_level(1, features)
        assert anchors.data_ptr() == first.data_ptr() and not anchors.is_inference()
        assert torch.equal(anchors, head.anchors._build_anchors(1, features))


def test_infinite_sampler_makes_mosaic_loader_endless(make_runner):
    sampler = {"train_dataloader.sampler.type": "InfiniteSampler"}
    loader = make_runner(STATIC | MOSAIC | sampler).train_dataloader
    assert len(list(islice(loader, 3 * len(loader)))) == 3 * len(loader)


@pytest.mark.parametrize(
    ("flags", "cpu_result", "gpu_result"),
    [({}, (1, 1.5e-3), (16, 3e-3)), ({"batch_size": 2}, *[(2, 1.5e-3 * 2**0.5)] * 2)],
)
def test_recipe_chooses_batch_size_and_rate_for_device(
    ships, tmp_path, run_device, flags, cpu_result, gpu_result
):
    options = {"data_root": str(ships), "work_dir": str(tmp_path)}
    runner = Runner.from_cfg(*build_train_config("s2anet_nano", options, TrainingFlags(**flags)))
    batch_size = runner.train_dataloader.batch_size
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.scale_lr(wrapper, runner.auto_scale_lr)
    actual = batch_size, wrapper.get_lr()["base_lr"][0]
    assert actual == pytest.approx(gpu_result if run_device == "cuda" else cpu_result)
    assert runner.cfg.train_dataloader.batch_size == batch_size


def test_scale_lr_is_capped_by_max_factor(make_runner):
    scaling = {"enable": True, "base_batch_size": 1, "max_factor": 2}
    runner = make_runner(SGD | {"auto_scale_lr": scaling, "train_dataloader.batch_size": 8})
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.scale_lr(wrapper, runner.auto_scale_lr)
    assert wrapper.get_lr()["lr"] == [2e-3]
