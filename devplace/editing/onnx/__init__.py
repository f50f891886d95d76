"""The ready-made edits, and what inspecting and comparing need, on the graph of an ONNX model."""
