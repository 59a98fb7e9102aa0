"""The problems that gpupool exists for, each beside its cure, on the real CUDA provider over the emulated device."""
