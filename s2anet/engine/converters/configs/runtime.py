"""Translates the optimizer, schedule, hooks and logging of a third-party config."""

from s2anet.engine.converters.configs.section import Section
from s2anet.structures.model_card import Settings

# The fields that are copied unchanged: from every lineage, and from mmrotate 1.x.
COMMON_FIELDS = (
    *("custom_imports", "load_from", "work_dir", "log_level", "auto_scale_lr"),
    "find_unused_parameters",
)
MMENGINE_FIELDS = (
    *("train_cfg", "val_cfg", "test_cfg", "param_scheduler", "env_cfg", "log_processor"),
    *("randomness", "resume", "custom_hooks", "model_wrapper_cfg", "sync_bn", "experiment_name"),
)
LOGGER_BACKENDS = {
    "TensorboardLoggerHook": "TensorboardVisBackend",
    "WandbLoggerHook": "WandbVisBackend",
}
AUTHORS_BATCH_SIZE = 8  # two tiles on each of four GPUs


def translate_runtime(root: Section, lineage: str) -> Settings:
    """Return the fields other than the model and the data, for the config `root` of `lineage`."""
    fields = root.read_items(*COMMON_FIELDS)
    if lineage.startswith("mmrotate1"):
        return fields | _translate_mmengine_runtime(root)
    if lineage.startswith("authors"):
        fields.setdefault("auto_scale_lr", {"enable": False, "base_batch_size": AUTHORS_BATCH_SIZE})
    fields["optim_wrapper"] = _translate_optimizer(root)
    return fields | _translate_schedule(root) | _translate_environment(root)


def _translate_mmengine_runtime(root: Section) -> Settings:
    root.ignore_keys("default_scope", "launcher")
    fields = root.read_items(*MMENGINE_FIELDS, "optim_wrapper")
    hooks: Settings = {}
    default_hooks = root.read_section("default_hooks")
    for name in default_hooks.values:
        hook = default_hooks.read_section(name)
        if hook.read_type() == "DetVisualizationHook":
            hook.expect_values(draw=False, show=False)
        elif hook.read_type() == "CheckpointHook":
            hooks[name] = hook.read_all() | {"type": "s2anet.CheckpointHook"}
        else:
            hooks[name] = hook.read_all() or None
    visualizer = root.read_section("visualizer")
    visualizer.ignore_keys("type", "name")
    backends = visualizer.read_value("vis_backends", [])
    if root.read_value("vis_backends", backends) != backends:
        root.notes.append("vis_backends is used, although the original visualizer ignored it.")
    fields |= {"default_hooks": hooks, "vis_backends": root.read_value("vis_backends", backends)}
    for name in ("val_evaluator", "test_evaluator"):
        fields[name] = _translate_evaluator(root, name)
    return fields


def _translate_evaluator(root: Section, name: str) -> Settings:
    """Translate the evaluator `name`. s2anet's reports both AP forms and writes submissions."""
    settings = {}
    for metric in root.read_sections(name):
        metric.read_type("DOTAMetric")
        metric.expect_values(metric="mAP", predict_box_type="rbox")
        metric.ignore_keys("format_only", "merge_patches", "outfile_prefix", "eval_mode", "prefix")
        if metric.read_value("iou_thrs", 0.5) not in (0.5, [0.5]):
            root.notes.append(f"For {name}.iou_thrs, metrics.json has AP50, AP75 and AP50:95.")
        settings["merge_iou_thr"] = metric.read_value("iou_thr", 0.1)
    return settings


def _translate_optimizer(root: Section) -> Settings:
    root.require_value("optimizer")
    optimizer, hook = root.read_section("optimizer"), root.read_section("optimizer_config")
    wrapper = {"type": "OptimWrapper", **optimizer.read_items("paramwise_cfg", "constructor")}
    wrapper["optimizer"] = optimizer.read_items(*optimizer.get_unread_keys())
    counts = hook.read_value("cumulative_iters")
    hook.expect_values(type="GradientCumulativeOptimizerHook" if counts else "OptimizerHook")
    if clip_grad := hook.read_value("grad_clip"):
        wrapper["clip_grad"] = clip_grad
    if counts:
        wrapper["accumulative_counts"] = counts
    if root.read_value("fp16") is not None:
        wrapper |= {"type": "AmpOptimWrapper", **root.read_section("fp16").read_items("loss_scale")}
    return wrapper


def _translate_schedule(root: Section) -> Settings:
    runner, evaluation = root.read_section("runner"), root.read_section("evaluation")
    by_epoch = runner.read_type("EpochBasedRunner", "IterBasedRunner") != "IterBasedRunner"
    length_key = "max_epochs" if by_epoch else "max_iters"
    length = runner.read_value(length_key) or root.require_value("total_epochs")
    root.ignore_keys("total_epochs")
    loop = {"type": "EpochBasedTrainLoop" if by_epoch else "IterBasedTrainLoop", length_key: length}
    loop["val_interval"] = evaluation.read_value("interval", 1)
    evaluation.ignore_keys("metric", "gt_dir", "imagesetfile", "nproc")
    evaluation.ignore_keys("save_best")  # best.pth is always saved
    checkpoint_config = root.read_section("checkpoint_config")
    checkpoint = checkpoint_config.read_items("interval", "max_keep_ckpts", "save_optimizer")
    checkpoint["by_epoch"] = by_epoch
    log_config = root.read_section("log_config")
    backends = [{"type": "LocalVisBackend"}]
    for hook in log_config.read_sections("hooks"):
        if backend := LOGGER_BACKENDS.get(hook.read_type("TextLoggerHook", *LOGGER_BACKENDS)):
            backends.append({"type": backend, **hook.read_items("init_kwargs")})
    return {
        "train_cfg": loop,
        "default_hooks": {"checkpoint": checkpoint, "logger": log_config.read_items("interval")},
        "vis_backends": backends,
        "log_processor": {"by_epoch": by_epoch},
        "param_scheduler": _translate_lr_config(root.read_section("lr_config"), by_epoch, length),
    }


def _translate_lr_config(lr_config: Section, runs_by_epoch: bool, length: int) -> list[Settings]:
    schedulers: list[Settings] = []
    start_factor = lr_config.read_value("warmup_ratio", 0.1)
    epoch_units = {"by_epoch": True, "convert_to_iter_based": True}
    warmup_units = epoch_units if lr_config.read_value("warmup_by_epoch") else {"by_epoch": False}
    warmup_span = {**warmup_units, "end": lr_config.read_value("warmup_iters", 0)}
    if (warmup := lr_config.read_value("warmup")) == "linear":
        schedulers.append({"type": "LinearLR", "start_factor": start_factor, **warmup_span})
    elif warmup == "constant":
        schedulers.append({"type": "ConstantLR", "factor": start_factor, **warmup_span})
    elif warmup:
        lr_config.reject_key("warmup")

    by_epoch = lr_config.read_value("by_epoch", runs_by_epoch)
    policy = lr_config.read_value("policy", "fixed").lower()
    run_units = epoch_units if runs_by_epoch > by_epoch else {"by_epoch": runs_by_epoch}
    run_span = {"end": length, **run_units}
    if policy == "step":
        step = lr_config.require_value("step")
        decay = {"gamma": lr_config.read_value("gamma", 0.1), "by_epoch": by_epoch}
        if isinstance(step, int):
            schedulers.append({"type": "StepLR", "step_size": step, **decay})
        else:
            schedulers.append({"type": "MultiStepLR", "milestones": step, **decay})
    elif policy in ("cosineannealing", "cosine"):
        ratio = lr_config.read_value("min_lr_ratio")
        min_lr = lr_config.read_value("min_lr", lr_config.read_value("target_lr", 0))
        minimum = {"eta_min": min_lr} if ratio is None else {"eta_min_ratio": ratio}
        schedulers.append({"type": "CosineAnnealingLR", **minimum, **run_span})
    elif policy == "poly":
        power, min_lr = lr_config.read_value("power", 1.0), lr_config.read_value("min_lr", 0)
        schedulers.append({"type": "PolyLR", "power": power, "eta_min": min_lr, **run_span})
    elif policy != "fixed":
        lr_config.reject_key("policy", "s2anet translates step, CosineAnnealing, poly and fixed")
    return schedulers


def _translate_environment(root: Section) -> Settings:
    root.ignore_keys("gpu_ids", "gpus", "device")
    if root.read_value("momentum_config"):
        root.reject_key("momentum_config")
    if [tuple(stage) for stage in root.read_value("workflow", [("train", 1)])] != [("train", 1)]:
        root.reject_key("workflow")
    for hook in root.read_sections("custom_hooks"):
        hook.read_type("NumClassCheckHook")
    environment = root.read_items("cudnn_benchmark")
    environment["dist_cfg"] = root.read_section("dist_params").read_items("backend")
    environment["mp_cfg"] = root.read_items("mp_start_method", "opencv_num_threads")
    fields: Settings = {"env_cfg": environment, "randomness": root.read_items("seed")}
    if resume_from := root.read_value("resume_from"):
        fields["load_from"] = resume_from
    return fields | {"resume": bool(root.read_value("auto_resume") or resume_from)}
