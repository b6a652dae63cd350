"""The `train` and `evaluate` functions, which the `train` and `test` commands call."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from s2anet.apis import deployed_model  # noqa: F401  (registers DeployedModel)
from s2anet.apis.backends.base import InferenceBackend
from s2anet.apis.backends.loading import is_exported, load_backend
from s2anet.apis.backends.pytorch import TorchBackend
from s2anet.engine.checkpoints.locations import find_last_checkpoint
from s2anet.engine.config import testing
from s2anet.engine.config.flags import build_config_options
from s2anet.engine.config.input_mode import enable_tta
from s2anet.engine.config.training import TrainingFlags, build_train_config
from s2anet.engine.metrics import DOTAMetric
from s2anet.engine.runner import Runner
from s2anet.errors import UserError


@dataclass(frozen=True)
class Run:
    """The result of `train`.

    Args:
        checkpoint: the last checkpoint, or None if the config saves none in a local directory.
        metrics: the last validation's scores, such as "mAP". Empty if nothing was validated.
        work_dir: the directory that holds the run's files.
    """

    checkpoint: Path | None
    metrics: dict[str, Any]
    work_dir: Path


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    classes: Sequence[str] | None = None,
    encoding: str | None = None,
    label_format: str | None = None,
    class_field: str | None = None,
    aoi: str | Path | None = None,
    work_dir: str | Path | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    size: int | None = None,
    whole: int | None = None,
    finetune: str | Path | None = None,
    teacher: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    heading: bool | Sequence[str] | None = None,
    lineage: str | None = None,
    launcher: str | None = None,
    options: Mapping[str, Any] | None = None,
    started: float | None = None,
) -> Run:
    """Train as `s2anet train` does. Each keyword is the flag of the same name.

    Args:
        config: a config file, or the name of a shipped config.
        resume: True for the work directory's last checkpoint, or a checkpoint's path.
        heading: the classes whose heading is learned, or True for all that may have one.
        options: config fields by their dotted keys, as in {"tiling.size": 512}.
        started: the `time.monotonic()` from which `minutes` count. The default is now.

    Returns:
        The last checkpoint, the last validation's scores and the work directory.
    """
    started = started or time.monotonic()
    flags = TrainingFlags(
        minutes=minutes,
        epochs=epochs,
        batch_size=batch_size,
        size=size,
        whole=whole,
        finetune=finetune,
        resume=resume,
        amp=amp,
        auto_scale_lr=auto_scale_lr,
        heading=heading,
        teacher=teacher,
    )
    options = build_config_options(
        options,
        data=data,
        classes=classes,
        encoding=encoding,
        label_format=label_format,
        class_field=class_field,
        aoi=aoi,
        work_dir=work_dir,
        lineage=lineage,
        launcher=launcher,
    )
    runner = Runner.from_cfg(*build_train_config(config, options, flags))
    runner.start_time = started
    runner.train()
    directory, loop = Path(runner.work_dir), runner.val_loop
    metrics = _get_dota_scores(loop.evaluator) if loop else {}
    return Run(find_last_checkpoint(directory), metrics, directory)


def evaluate(
    checkpoint: str | Path,
    config: str | Path | None = None,
    *,
    data: str | Path | None = None,
    classes: Sequence[str] | None = None,
    encoding: str | None = None,
    label_format: str | None = None,
    class_field: str | None = None,
    aoi: str | Path | None = None,
    work_dir: str | Path | None = None,
    tile: int | None = None,
    resize: int | None = None,
    tta: bool = False,
    sparse: bool = False,
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
    lineage: str | None = None,
    launcher: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score a checkpoint or an exported model as `s2anet test` does. Each keyword is a flag.

    Args:
        checkpoint: a checkpoint, a published model's name, or an exported model.
        config: a config file or a shipped config's name. The default is the checkpoint's config.
        options: config fields by their dotted keys, as in {"tiling.size": 512}.

    Returns:
        The content of metrics.json. With a metric other than `DOTAMetric`, its scores.
    """
    options = build_config_options(
        options,
        data=data,
        classes=classes,
        encoding=encoding,
        label_format=label_format,
        class_field=class_field,
        aoi=aoi,
        work_dir=work_dir,
        lineage=lineage,
        launcher=launcher,
    )
    if tta and (sparse or is_exported(checkpoint)):
        raise UserError("--tta runs a checkpoint densely; it takes no exported model or --sparse")
    if is_exported(checkpoint):
        if sparse:
            raise UserError(f"{checkpoint} is an exported model, which is always dense")
        backend = load_backend(checkpoint, config, lineage=options.get("lineage"))
        cfg = testing.build_exported_test_config(checkpoint, backend.card, options, tile, resize)
        testing.add_test_outputs(cfg, out, show_dir)
        return _test_backend(cfg, backend, options)
    cfg, weights = testing.build_test_config(checkpoint, config, options, tile, resize)
    testing.add_test_outputs(cfg, out, show_dir)
    if sparse:
        dense_backend = TorchBackend.build(cfg, weights, torch.device("cpu"))
        return _test_backend(cfg, dense_backend.optimize_for_inference(False, sparse=True), options)
    if tta:
        enable_tta(cfg)
    return _run_test(Runner.from_cfg(cfg, weights))


def _test_backend(
    cfg: Config, backend: InferenceBackend, options: Mapping[str, Any]
) -> dict[str, Any]:
    testing.set_deployed_model(cfg, asdict(backend.postprocessing), options)
    runner = Runner.from_cfg(cfg, card=backend.card)
    model: Any = runner.model
    getattr(model, "module", model).backend = backend
    for note in backend.notes:
        runner.log_message(note)
    return _run_test(runner)


def _run_test(runner: Runner) -> dict[str, Any]:
    metrics = runner.test()
    return _get_dota_scores(runner.test_evaluator) or metrics


def _get_dota_scores(evaluator: Any) -> dict[str, Any]:
    return next((m.scores for m in evaluator.metrics if isinstance(m, DOTAMetric)), {})
