"""ONNX Runtime sessions as residents. No other package imports onnxruntime.

A call passes from `session.py` to `runs.py`, to `merger.py` if it is batched, and to `engine.py`, which runs the model.

- A *feed* is one run's inputs, by name.
- A *proof* (`proofs.py`) runs made-up rows, to show that merging or padding is safe before any answer relies on it.
  A *spot check* (`merger.py`) later runs one call of a real batch again alone.
- A *graph* (`graphs.py`) is a run that the device has captured, and can *replay* with one launch. A *plain* run uses
  none. The model's own graph of operators is read in `gpupool.model`.
- *Staging* (`staging.py`) is page-locked memory, through which inputs and outputs pass on CUDA.
"""
