"""mmengine's runner, configured from the data and with concise console output."""

import copy
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop
from mmengine.runner import Runner as MMRunner
from torch import nn
from torch.utils.data import DataLoader

from s2anet.compat.config_text import cache_config_formatting
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.loaders.mosaic_loader import MosaicLoader
from s2anet.engine import checkpointing, device, loaders, preflight
from s2anet.engine.checkpoints.locations import NEW_RUN_MARKER_NAME, is_last_checkpoint
from s2anet.engine.checkpoints.reading import Checkpoint
from s2anet.engine.config.build_errors import convert_config_errors
from s2anet.engine.config.data import adapt_config_to_data, inject_shared_fields
from s2anet.engine.config.head_type import has_supported_head
from s2anet.engine.config.initial_checkpoint import get_default_work_dir, load_initial_checkpoint
from s2anet.engine.config.input_mode import describe_input_mode
from s2anet.engine.config.validation import check_settings, explain_model_error
from s2anet.engine.config.vis_backends import configure_vis_backends
from s2anet.engine.cost import describe_missing_tiles
from s2anet.engine.hooks.runtime import FIRST_HOOKS, LAST_HOOKS
from s2anet.engine.hooks.step_log import StepLogHook
from s2anet.engine.logging import limit_console_to_warnings
from s2anet.engine.optimizers import wrappers
from s2anet.engine.optimizers.schedulers import ScheduleHook
from s2anet.engine.runner_state import unwrap_dataset
from s2anet.engine.seeding import init_worker
from s2anet.engine.step.hook import StaticStepHook
from s2anet.engine.step.obstacles import find_step_obstacle
from s2anet.engine.timed_loop import select_train_loop
from s2anet.engine.work_dir import claim_work_directory, lock_work_directory
from s2anet.errors import UserError
from s2anet.layers.memory_format import set_memory_format
from s2anet.models.detectors.rotated_detector import adapt_model_config
from s2anet.progress import set_run_progress, share_progress
from s2anet.registry import RUNNERS
from s2anet.structures.model_card import ModelCard
from s2anet.utils.console import format_count, format_name_list, print_message
from s2anet.utils.nested import iter_nested

DEFAULT_SCHEDULER_HOOK = {"type": "ParamSchedulerHook"}


@contextmanager
def _explain_forward_errors() -> Iterator[None]:
    """Raise `UserError` for the config errors that surface only in a forward pass."""
    try:
        yield
    except RuntimeError as error:
        if "view size is not compatible" in str(error):
            raise UserError(
                f"a layer may not take channels-last tensors; set channels_last=False: {error}"
            ) from error
        if not re.search(r"expected input.* to have \d+ channels", str(error)):
            raise
        raise UserError(
            "model.neck.in_channels must be the backbone's widths, and model.bbox_head.in_channels "
            f"the neck's out_channels: {error}"
        ) from error


@RUNNERS.register_module()
class Runner(MMRunner):
    """The runner of the `train` and `test` commands.

    Build it with `Runner.from_cfg`, or name it in a config's `runner_type`.
    """

    # The manual publishes each public method that has a docstring, so the others have comments.

    optim_wrapper: Any  # a config until it is built
    _train_dataloader: Any  # a config until it is built
    _initial_checkpoint: Checkpoint | None = None  # `load_from`, after reading and until loading
    dataset_index: DatasetIndex | None = None  # None if the config uses mmdet's datasets
    start_time: float | None = None  # the time.monotonic() from which max_minutes counts
    owns_work_dir = False  # True once it has resumed or started the work directory's run
    step_hook: StaticStepHook | None = None  # None if the model's `train_step` runs
    batch_obstacle: str | None = None  # why the static step needs batches in mmdet's format

    @classmethod
    @cache_config_formatting()
    def from_cfg(
        cls, cfg: Config, start: Checkpoint | None = None, card: ModelCard | None = None
    ) -> "Runner":
        """Validate a copy of `cfg`, complete it from the data, and build a runner.

        Common config errors are raised before anything is built or written.

        Args:
            cfg: the config, as `load_config` returns it.
            start: the checkpoint `cfg.load_from`, if the caller has already read it and adapted
                `cfg` to it.
            card: replaces `start`'s model card for a model that already holds its weights.
        """
        cfg, dataset_index = copy.deepcopy(cfg), None
        configure_vis_backends(cfg)
        check_settings(cfg)
        start = start or load_initial_checkpoint(cfg, {})
        cfg.setdefault("work_dir", get_default_work_dir(cfg))
        loader_configs = [cfg.get("train_dataloader"), cfg.get("test_dataloader")]
        if "s2anet.SceneDataset" in iter_nested(loader_configs):
            card = start.card if start and not cfg.get("finetune") else card
            heading = start.card.heading if start else ()
            dataset_index = adapt_config_to_data(cfg, card.classes if card else (), heading)
            preflight.check_monitored_metrics(cfg)
        # The logger prints only warnings, so a config without this hook would show no progress.
        cfg.setdefault("default_hooks", {})
        cfg.default_hooks.setdefault("console", {"type": "s2anet.ConsoleHook"})
        runner = super().from_cfg(cfg)
        runner.dataset_index, runner._initial_checkpoint = dataset_index, start
        return runner

    # Training and testing

    @cache_config_formatting()
    @_explain_forward_errors()
    def train(self) -> nn.Module:
        self.start_time = self.start_time or time.monotonic()
        if (interval := self.cfg.train_cfg.get("val_interval", 1)) < 1:
            raise UserError(f"train_cfg.val_interval must be at least 1, got {interval}")
        index = self.dataset_index
        if index and not index.get_scenes("val"):
            self._val_loop = None
        self._log_inputs()
        preflight.check_training(self)
        if self.rank == 0 and index and (cache_note := describe_missing_tiles(self.cfg, index)):
            self.log_message(cache_note)
        try:
            with claim_work_directory(self):
                model = super().train()
        except KeyboardInterrupt:
            # While the marker exists, the last checkpoint is a previous run's.
            if not Path(self.work_dir, NEW_RUN_MARKER_NAME).exists():
                print_message(
                    f"Add --resume to continue from the last checkpoint in {self.work_dir}."
                )
            raise
        finally:
            set_run_progress(0)
            if isinstance(loader := getattr(self._train_loop, "dataloader", None), MosaicLoader):
                loader.pool.cancel_filling()
        self.log_message(f"Done. The checkpoints are in {self.work_dir}")
        return model

    @cache_config_formatting()
    @_explain_forward_errors()
    def test(self) -> dict[str, float]:
        preflight.check_output_paths(self.cfg, self.dataset_index, "test")
        self._log_inputs()
        if self.dataset_index and self._initial_checkpoint:
            self.log_message(describe_input_mode(self.cfg))
        for metric in self.test_evaluator.metrics:
            if getattr(metric, "out_dir", "") is None:
                metric.out_dir = self.work_dir
        with lock_work_directory(Path(self.work_dir)):
            metrics = super().test()
        if not self.dataset_index:  # DOTAMetric prints a table itself
            print_message("\n".join(f"{name} {value}" for name, value in metrics.items()))
        return metrics

    # Environment and logging

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        with device.prepare_launcher(self.launcher, env_cfg) as launcher_env_cfg:
            super().setup_env(launcher_env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        # Runs with one name share a log file and a message hub. Names have 1-second resolution.
        while MMLogger.check_instance_created(self._experiment_name):
            self._experiment_name += "+"
        return limit_console_to_warnings(super().build_logger(*args, **kwargs))

    def build_visualizer(self, visualizer: Any = None) -> Any:
        # For a name already in use, mmengine returns that run's visualizer, with its directory.
        if isinstance(visualizer, dict):
            visualizer = {**visualizer, "name": self._experiment_name}
        return super().build_visualizer(visualizer)

    def dump_config(self) -> None:
        # The log holds every run's config. `WorkDirHook` writes the file, for training only.
        pass

    def log_message(self, message: str) -> None:
        # Write `message` to both the console and the log file.
        print_message(message)
        self.logger.info(message.encode(errors="backslashreplace").decode())

    def _log_inputs(self) -> None:
        print_message(f"Log: {self.logger.log_file}")
        notes = list(self._initial_checkpoint.notes) if self._initial_checkpoint else []
        if self.dataset_index:
            classes = self.cfg.classes
            notes.append(f"{format_count(len(classes), 'class')}: {format_name_list(classes, 30)}")
            notes += self.dataset_index.notes
        for note in notes:
            self.log_message(note)

    # Model

    @convert_config_errors("model")
    def build_model(self, model: Any) -> nn.Module:
        try:
            model = super().build_model(adapt_model_config(model))
        except (KeyError, TypeError) as error:
            explain_model_error(self.cfg, error)
            raise
        device.optimize_model(model, self.cfg)
        return model

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not self.distributed:
            return super().wrap_model(model_wrapper_cfg, model)
        return device.wrap_distributed(model, model_wrapper_cfg, self.cfg, super().wrap_model)

    def _init_model_weights(self) -> None:
        if self._initial_checkpoint and has_supported_head(self.cfg):
            return  # the checkpoint replaces every weight, so no pretrained file is downloaded
        set_memory_format(self.model, torch.contiguous_format)  # the draws depend on the format
        super()._init_model_weights()
        if device.is_channels_last_enabled(self.cfg):
            set_memory_format(self.model, torch.channels_last)

    def _maybe_compile(self, target: str) -> None:
        if not (self.step_hook and target == "train_step"):  # `step_hook` compiles its step
            super()._maybe_compile(target)

    # Optimizer

    @convert_config_errors("optim_wrapper")
    def build_optim_wrapper(self, optim_wrapper: Any) -> OptimWrapper:
        if not isinstance(optim_wrapper, dict):
            return super().build_optim_wrapper(optim_wrapper)
        wrapper = super().build_optim_wrapper(wrappers.configure_optim_wrapper(self, optim_wrapper))
        wrappers.prepare_optimizers(wrapper)
        return wrapper

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: Any = None) -> None:
        """Scale the learning rates with the total batch size, and print the result.

        mmengine always scales linearly. Here Adam and Muon scale with the square root.

        Args:
            optim_wrapper: the built wrapper, whose rates are changed in place.
            auto_scale_lr: the config field, with `enable`, `base_batch_size` and `max_factor`.
        """
        wrappers.scale_learning_rates(self, optim_wrapper, auto_scale_lr or {})

    build_param_scheduler = convert_config_errors("param_scheduler")(MMRunner.build_param_scheduler)

    # Loops and data loaders

    @convert_config_errors("training settings")
    def build_train_loop(self, loop: Any) -> BaseLoop:
        if isinstance(loop, dict):
            if device.is_static_step_enabled(self.cfg):
                self._register_static_step()
            self._train_dataloader = loaders.build_train_loader(self, self._train_dataloader)
        return super().build_train_loop(select_train_loop(loop))

    build_val_loop = convert_config_errors("validation settings")(MMRunner.build_val_loop)
    build_test_loop = convert_config_errors("test settings")(MMRunner.build_test_loop)

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        progress = share_progress()  # before any worker is forked
        if self.dataset_index:
            dataloader = inject_shared_fields(dataloader, self.cfg, self.dataset_index)
        loader = super().build_dataloader(dataloader, *args, **kwargs)
        if isinstance(dataloader, dict) and "worker_init_fn" not in dataloader:
            loader.worker_init_fn = partial(init_worker, self.rank, progress)
        if hasattr(dataset := unwrap_dataset(loader), "summary"):
            self.log_message(dataset.summary)
        return loaders.batch_validation_tiles(loader, self.cfg)

    # Hooks

    @convert_config_errors("hooks")
    def register_hooks(self, default_hooks: Any = None, custom_hooks: Any = None) -> None:
        for hook_class in (*FIRST_HOOKS, *LAST_HOOKS):
            self.register_hook(hook_class())
        super().register_hooks(default_hooks, custom_hooks)

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        hooks = {"runtime_info": StepLogHook(), **(hooks or {})}
        if hooks.get("param_scheduler", DEFAULT_SCHEDULER_HOOK) == DEFAULT_SCHEDULER_HOOK:
            hooks["param_scheduler"] = ScheduleHook()
        super().register_default_hooks(hooks)

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        super().register_hook(hook, priority)
        # mmengine puts a new hook after those of equal priority, also at "LOWEST".
        self._hooks.sort(key=lambda registered: isinstance(registered, LAST_HOOKS))

    def _register_static_step(self) -> None:
        self.optim_wrapper = self.build_optim_wrapper(self.optim_wrapper)
        if obstacle := find_step_obstacle(self):
            self.log_message(f"The step runs without a CUDA graph, because {obstacle}.")
        else:
            self.step_hook = StaticStepHook()
            self.register_hook(self.step_hook)

    # Checkpoints

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **options: Any) -> None:
        with checkpointing.stage_checkpoint(out_dir, filename) as directory:
            super().save_checkpoint(directory, filename, *args, **options)

    def load_checkpoint(self, filename: str, map_location: Any = "cpu") -> dict[str, Any]:
        checkpoint, self._initial_checkpoint = self._read_checkpoint(filename), None
        checkpointing.load_model_weights(self, checkpoint)
        self._has_loaded = True
        self.log_message(f"Loaded {filename}")
        return checkpoint.content

    def resume(self, filename: str, **options: Any) -> None:
        restore = partial(super().resume, filename, **options)
        checkpointing.resume_run(self, self._read_checkpoint(filename), restore)
        self.owns_work_dir = is_last_checkpoint(Path(self.work_dir), Path(filename).expanduser())

    def _read_checkpoint(self, filename: str) -> Checkpoint:
        if self._initial_checkpoint is None or self._initial_checkpoint.path != filename:
            is_supported = has_supported_head(self.cfg)
            self._initial_checkpoint = Checkpoint(filename, is_supported_head=is_supported)
        return self._initial_checkpoint
