"""Finds a model's files. It never parses one, which would need the onnx package and a copy of the weights."""

import mmap
import os
import posixpath
import re

from gpupool.errors import StartupError

ModelSource = str | os.PathLike[str] | bytes

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")

# A tensor's external_data entry in protobuf: the key "location", then the value's length as a varint.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")


def locate_model(model: ModelSource) -> str | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"the model must be a path, an hf:// address or bytes, not {type(model).__name__}")
    path = os.fsdecode(model)
    return download(path) if path.startswith("hf://") else os.path.join(os.getcwd(), path)


def download(address: str) -> str:
    """The model's path in the Hub's cache, with its external data beside it. Workers use no network."""
    from huggingface_hub import hf_hub_download

    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ValueError(f"{address!r} is not of the form hf://owner/repo/file or hf://owner/repo@revision/file")
    try:
        path = hf_hub_download(parts["repo"], parts["file"], revision=parts["revision"])
        for name in external_data_names(path):
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(parts["file"]), name))
            hf_hub_download(parts["repo"], beside, revision=parts["revision"])
    except Exception as error:
        raise StartupError(f"could not download {address}: {error}") from error
    return path


def external_data_names(model: str) -> list[str]:
    """Paths relative to the model's folder."""
    if not os.path.getsize(model):
        return []
    names = set()
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for found in _LOCATION.finditer(data):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
            # Metadata has the same form, but is field 14 of the model where this is field 13 of a tensor.
            entry_length = len(found[0]) + length
            if data[found.start() - (2 if entry_length < 128 else 3)] == 0x6A:
                names.add(os.fsdecode(data[found.end() : found.end() + length]))
    return sorted(names)


def is_dynamically_quantised(model: str | bytes) -> bool:
    if isinstance(model, bytes):
        return _has_dynamic_quantiser(model)
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return _has_dynamic_quantiser(data)


def _has_dynamic_quantiser(data: bytes | mmap.mmap) -> bool:
    if data.find(b"DynamicQuantize") < 0:  # one pass over the weights rules out all three
        return False
    operators = b"DynamicQuantizeLinear", b"DynamicQuantizeMatMul", b"DynamicQuantizeLSTM"
    return any(data.find(b"\x22%c%s" % (len(name), name)) >= 0 for name in operators)  # a node's op_type
