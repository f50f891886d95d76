"""From ONNX to ONNX, one job each."""
