"""Selection of the inference backend by file suffix. Only the selected runtime is imported."""

from pathlib import Path

from s2anet.apis.backends.base import InferenceBackend
from s2anet.apis.backends.exported import ExportedBackend
from s2anet.apis.backends.onnx import open_onnx
from s2anet.apis.backends.openvino import open_openvino
from s2anet.errors import UserError

SESSION_OPENERS = {".onnx": open_onnx, ".xml": open_openvino}


def is_exported(model: str | Path) -> bool:
    """Return whether the path `model` has the suffix of an exported model."""
    return Path(model).suffix.lower() in (*SESSION_OPENERS, ".pt2")


def load_backend(
    checkpoint: str | Path,
    config: str | Path | None = None,
    device: str | None = None,
    lineage: str | None = None,
    resize: int | None = None,
    half: bool = False,
    sparse: bool = False,
) -> InferenceBackend:
    """Load a checkpoint, an ONNX file or an OpenVINO model, optimized for inference.

    The arguments are those of `Detector`. An exported model ignores `sparse`, and rejects `config`,
    `lineage`, `resize` and `half`.
    """
    if not is_exported(checkpoint):
        from s2anet.apis.backends.pytorch import TorchBackend  # imports mmdet

        backend = TorchBackend.load(checkpoint, config, device, lineage, resize=resize)
        return backend.optimize_for_inference(half, sparse)
    path = Path(checkpoint).expanduser()
    if (open_session := SESSION_OPENERS.get(path.suffix.lower())) is None:
        raise UserError(f"{path} is for torch.export.load; expected a .pth, .onnx or .xml file")
    if config or lineage or resize or half:
        raise UserError(f"{path} is an exported model: it takes no config, lineage, resize or half")
    return ExportedBackend.from_session(open_session(path, device), path)
