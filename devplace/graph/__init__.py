"""The strict ONNX builder, constant folding and pins on nodes."""
