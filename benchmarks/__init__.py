"""Side-by-side measurements. Run each from the repository's root, as `python -m benchmarks.NAME`."""

import os

# Importing ONNX Runtime would otherwise start a thread that looks up an outside host.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
