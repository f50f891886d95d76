"""Recurrent nets: single cells, any step net as a Loop, and the standard ones as the LSTM and GRU of ONNX."""
