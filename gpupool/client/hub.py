"""Downloads `hf://owner/repo/file` from the Hugging Face Hub, in the caller: a pool itself uses no network."""

import posixpath
import re

from gpupool.wire.errors import StartupError
from gpupool.wire.modelfiles import external_data_names

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


def download(address: str) -> str:
    """The model's path in the Hub's cache, with its external data beside it."""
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
