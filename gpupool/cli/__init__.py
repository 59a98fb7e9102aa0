"""The `gpupool` command."""
