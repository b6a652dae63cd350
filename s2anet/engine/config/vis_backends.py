"""Applies a config's `vis_backends`, which log to TensorBoard or Weights & Biases."""

from importlib.util import find_spec

from mmengine.config import Config

from s2anet.errors import UserError

BACKEND_PACKAGES = {"TensorboardVisBackend": "tensorboard", "WandbVisBackend": "wandb"}


def configure_vis_backends(cfg: Config) -> None:
    """Pass `cfg.vis_backends` to the visualizer, and check that their packages are installed.

    A `visualizer` that has its own backends, as in mmdet's configs, keeps them.
    """
    visualizer = cfg.get("visualizer") or {"type": "Visualizer"}
    if not visualizer.get("vis_backends") and (entries := cfg.get("vis_backends")):
        entries = entries if isinstance(entries, list | tuple) else [entries]
        backends = [{"type": entry} if isinstance(entry, str) else entry for entry in entries]
        cfg.visualizer = visualizer = {**visualizer, "vis_backends": backends}
    for backend in visualizer.get("vis_backends") or ():
        backend_type = str(backend.get("type")) if isinstance(backend, dict) else ""
        if (package := BACKEND_PACKAGES.get(backend_type)) and not find_spec(package):
            raise UserError(f"vis_backends: {backend_type} needs: pip install {package}")
