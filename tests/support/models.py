"""Small ONNX models, made on the spot."""


def model(graph, opsets='"": 18, "ai.onnx.ml": 3'):
    import onnx.parser  # only now: it can take a second, and workers import the tests' modules

    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> {graph}")


def model_bytes(graph):
    return model(graph).SerializeToString()


def add(amount):
    return model_bytes(f"add (float[N] x) => (float[N] y) <float k = {{{amount}}}> {{ y = Add(x, k) }}")


def identity(onnx_type):
    return model_bytes(f"identity ({onnx_type} x) => ({onnx_type} y) {{ y = Identity(x) }}")
