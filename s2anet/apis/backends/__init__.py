"""Inference backends: PyTorch, ONNX Runtime and OpenVINO."""
