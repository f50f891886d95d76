"""Caffe2's Int8 operators: with the exact arithmetic of its QNNPACK kernels, or in the QDQ form."""
