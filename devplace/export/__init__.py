"""Caffe2 nets to standard ONNX."""
