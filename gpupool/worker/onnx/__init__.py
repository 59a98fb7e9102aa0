"""ONNX Runtime sessions as residents. No other package imports onnxruntime."""
