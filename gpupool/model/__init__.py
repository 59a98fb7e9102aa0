"""A model without ONNX Runtime: its options, its signature and its files."""
