"""Finds a model's files: on disk or on the Hugging Face Hub, with the external data that it names."""

import mmap
import os
import posixpath
import re
import secrets
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpupool.errors import StartupError
from gpupool.protocol.files import MISSING, source_version

ModelSource = str | os.PathLike[str] | bytes

# The Hub's client has a parser from 1.13 on, but transformers 4 cannot be installed beside that.
_ADDRESS = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>model|dataset|space)s/)?+(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?/(?P<file>.+)"
)
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}/")
EXTERNAL_DATA_MARK = b"\n\x08location"  # a model has these bytes if some tensor lies in another file


def locate_model(model: ModelSource) -> str | bytes:
    """A model's bytes or its absolute path. A model on the Hub is downloaded first."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"the model must be a path, an hf:// address or bytes, not {type(model).__name__}")
    path = os.fsdecode(model)
    return download(path) if path.startswith("hf://") else os.path.join(os.getcwd(), path)


def download(address: str) -> str:
    """Downloads a model and its external data to the Hub's cache, and returns its path. Workers use no network."""
    from huggingface_hub import hf_hub_download

    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ValueError(f"{address!r} is not of the form hf://owner/repo/file or hf://owner/repo@revision/file")
    fetch, file = partial(hf_hub_download, parts["repo"], repo_type=parts["kind"]), parts["file"]
    try:
        model = Path(fetch(file, revision=parts["revision"] and unquote(parts["revision"])))
        # The cache names each snapshot for its commit. A branch could move between one file and the next.
        commit = model.parents[len(Path(file).parts) - 1].name
        names = external_data_names(model)
        for name in names:
            if posixpath.normpath(name).startswith(("/", "../")):
                raise ValueError(f"its external data, {name!r}, lies outside its folder, which ONNX forbids")
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(file), name))
            fetch(beside, revision=commit)
    except Exception as error:
        raise StartupError(f"could not download {address}: {error}") from error
    return str(_gathered(model, names))


def _gathered(model: Path, external_names: list[str]) -> Path:
    """A path to the model whose folder also holds its external data, even once symbolic links are followed.

    ONNX Runtime before 1.32 requires that, but the Hub's cache may spread a model's files over several folders. So they
    are gathered by hard links. Those take no space, and lie inside the cache's snapshot, so they are deleted with it.
    """
    targets = {name: (model.parent / name).resolve() for name in (model.name, *external_names)}
    if all(target.is_relative_to(targets[model.name].parent) for target in targets.values()):
        return model
    folder = model.parent / ".gpupool"
    try:
        for name, target in targets.items():
            _link(target, folder / name)
    except OSError:  # a read-only cache, from which ONNX Runtime 1.32 can still load
        return model
    return folder / model.name


def _link(target: Path, link: Path) -> None:
    """Makes or renews a hard link in one step, as other processes may be loading the same model."""
    if link.exists() and link.samefile(target):
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    fresh = link.with_name(secrets.token_hex(8))
    fresh.hardlink_to(target)
    fresh.replace(link)
    fresh.unlink(missing_ok=True)  # left in place if another process has just made the same link


def model_files(model: str, found_at: str | None = None) -> list[str]:
    """The paths of a model and of its external data. A model that has been deleted is read where it is `found_at`."""
    readable = found_at or model
    names = _names_in(readable, source_version(os.fsencode(readable), "file"))
    return [model, *(os.path.join(os.path.dirname(model), name) for name in names)]


@lru_cache(64)
def _names_in(model: str, version: str) -> list[str]:
    """The names of a model's external data. They are cached by `version`, as finding them reads the whole model."""
    return [] if version == MISSING else external_data_names(model)


def model_identity(model: str | bytes) -> object:
    """A value that is equal for two paths of one model. The Hub's cache gives a file another path at each commit."""
    if isinstance(model, bytes):
        return model
    model = str(Path(model))
    if not _SNAPSHOT.search(model):
        return model
    return _SNAPSHOT.sub("/", model), [source_version(os.fsencode(path), "file") for path in model_files(model)]


def external_data_names(model: str | os.PathLike[str]) -> list[str]:
    """The files that hold a model's tensors, relative to its folder. A file that is not ONNX names none."""
    if not os.path.getsize(model):
        return []
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        # Parsing copies the weights that are in the file. Most models hold all of theirs, and so lack this key.
        if data.find(EXTERNAL_DATA_MARK) < 0:
            return []
        from google.protobuf.message import DecodeError
        from onnx import ModelProto

        parsed = ModelProto()
        with memoryview(data) as view:
            try:
                parsed.ParseFromString(view)
            except DecodeError:  # ONNX Runtime's own format, or a corrupt file, which it will report
                return []
    entries = (entry for tensor in _tensors(parsed) for entry in tensor.external_data)
    return sorted({os.fsdecode(entry.value) for entry in entries if entry.key == "location" and entry.value})


def _tensors(message: Any) -> Iterator[Any]:
    """Every tensor in part of a model, at any depth. The onnx package's own walk leaves out sparse ones."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(part)
