"""The PyTorch functions that nets from PyTorch's Caffe2 route call through the ATen operator."""
