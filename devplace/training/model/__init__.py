"""What trains, read from a Caffe2 net or an ONNX model, and how it is written back."""
