"""Loads a model's tokenizer, with any version of the tokenizers package."""

from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def load_tokenizer(repository: str) -> Any:
    """The tokenizer never pads, even if its file asks for padding."""
    loaded: Any = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    if not hasattr(loaded, "compile"):  # before version 1, which transformers does not allow yet
        loaded.no_padding()
        return loaded
    loaded.padding = None
    return loaded.compile()
