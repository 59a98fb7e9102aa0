"""What the installed ONNX Runtime can do on CUDA, for tests that run with both the newest wheel and the oldest."""

import importlib.metadata

import pytest
from packaging.version import Version

from tests.emulator.build import cuda_provider

VERSION = Version(importlib.metadata.version("onnxruntime-gpu" if cuda_provider() else "onnxruntime"))

HAS_CUDA_GRAPHS = Version("1.31.1") <= VERSION
STAGES_OUTPUTS = Version("1.32") <= VERSION
RUNTIME = "libcudart.so.13" if Version("1.27") <= VERSION else "libcudart.so.12"

needs_cuda_graphs = pytest.mark.skipif(not HAS_CUDA_GRAPHS, reason="gpupool captures no CUDA graphs with this wheel")
needs_staged_outputs = pytest.mark.skipif(not STAGES_OUTPUTS, reason="gpupool stages no outputs with this wheel")
