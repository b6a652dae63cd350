"""Loading of an ONNX file into ONNX Runtime."""

from pathlib import Path

import torch

from s2anet.apis.backends.exported import METADATA_KEY, Session, import_extra
from s2anet.errors import UserError
from s2anet.utils.limits import check_model_size


def open_onnx(path: Path, device: str | None) -> Session:
    """Load the ONNX file at `path` on `device`, which defaults to CUDA if the runtime has it."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    check_model_size(path)
    device_type, _, device_index = (device or "").partition(":")
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if device_type not in ("", "cpu") and not (device_type == "cuda" and has_cuda):
        raise UserError(f"this onnxruntime cannot use the device {device!r}")
    cuda_provider = "CUDAExecutionProvider", {"device_id": int(device_index or 0)}
    providers = [cuda_provider] if has_cuda and device_type != "cpu" else []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, [*providers, "CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no narrower common base class
        raise UserError(f"cannot read {path} as an ONNX model: {error}") from error
    return Session(
        lambda images: session.run(None, {"images": images}),
        session.get_modelmeta().custom_metadata_map.get(METADATA_KEY),
        f"onnxruntime ({session.get_providers()[0]})",
    )
