"""ONNX Runtime sessions as residents. No other package imports onnxruntime.

A call passes from `session.py` to `runs.py`, to `merger.py` if it is batched, and to `engine.py`, which runs the model.
"""
