"""Side-by-side measurements. README.md in this folder gives each one's command and method."""

import os
import sys

# Importing ONNX Runtime would otherwise start a thread that looks up an outside host.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# The examples import one another as scripts do, by their bare names.
sys.path.append(os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "examples"))
