"""Export to ONNX, OpenVINO and torch.export."""
