"""What a file's name says: its format, or that it is no part of the data."""

import codecs
import mimetypes
import re
from dataclasses import dataclass, replace

from gpupool.jobs.csv_layout import NO_HEADER
from gpupool.jobs.errors import WrongOption
from gpupool.jobs.input_files import CODECS

PATHS = "paths"  # the format of files that are not read, as each is an item

_TEXTS = ("text", "jsonl", "json", "csv", "tsv")
_FORMATS = (*_TEXTS, "parquet", "arrow", "webdataset", "npy", "npz", PATHS)
_ALIASES = {"txt": "text", "ndjson": "jsonl", "pq": "parquet", "feather": "arrow", "arrows": "arrow"}
_BY_ENDING = {name: name for name in ("text", "jsonl", "csv", "tsv", "parquet", "arrow", "npy", "npz")} | _ALIASES
_BY_ENDING |= {"json": "jsonl", "tar": "webdataset", "tgz": "webdataset"}

_HIDDEN = re.compile(r"(^|/)(\.[^/]*|thumbs\.db|desktop\.ini|__macosx|__pycache__)(/|$)", re.IGNORECASE)
# What operating systems, office programs, file servers and Hadoop leave behind.
_LITTER = re.compile(
    r"(^|/)(ehthumbs\.db|icon\r|~\$[^/]*|@eadir|\$recycle\.bin|system volume information|lost\+found)(/|$)"
    r"|([:\uf03a]zone\.identifier|_\$folder\$)$",
    re.IGNORECASE,
)
_BESIDE_ITEMS = re.compile(
    r"(^|/)((readme|licen[cs]e)(\.(md|txt|rst))?|metadata\.(jsonl?|csv|parquet)|dataset_infos?\.json|_success)$",
    re.IGNORECASE,
)
# `_SUCCESS`, `_temporary/`, and what comes with a download. But `license_plates.csv` and `_c0=1/` are data.
_BESIDE_ROWS = re.compile(r"(^|/)(_[^/=]*/|(_[^/]*|(readme|licen[cs]e|dataset_infos?)(\.[^/]*)?)$)", re.IGNORECASE)
_BESIDE_ARROW = re.compile(r"(^|/)(state\.json|dataset_dict\.json|cache-[0-9a-f]{16}[^/]*\.arrow|[^/]*\.lock)$")


@dataclass(frozen=True)
class Format:
    """The value of `--format`. An option that is None is found from the file."""

    name: str
    header: int | None = None  # the line that names the columns, from 1
    separator: str | None = None
    encoding: str | None = None
    quoted: str | None = None  # "yes" or "no"

    @classmethod
    def parse(cls, text: str) -> "Format":
        """Reads `NAME:OPTION=VALUE:...`."""
        name, *options = re.split(r":(?=\w)", text)
        parsed = cls(_ALIASES.get(name.lower(), name.lower()))
        if parsed.name not in _FORMATS:
            raise WrongOption(f"format must be one of {', '.join(_FORMATS)}, not {text!r}")
        is_table = parsed.name in ("csv", "tsv")
        for option, _, value in (each.partition("=") for each in options):
            value = "\t" if value in ("tab", r"\t") else value
            if is_table and option == "sep" and len(value) == 1:
                parsed = replace(parsed, separator=value)
            elif is_table and option == "quoted" and value in ("yes", "no"):
                parsed = replace(parsed, quoted=value)
            elif is_table and option == "header" and (value.lower() == "none" or value.isdecimal()):
                if value.isdecimal() and not int(value):
                    raise WrongOption("header counts lines from 1. For a file without one, write header=none")
                parsed = replace(parsed, header=int(value) if value.isdecimal() else NO_HEADER)
            elif parsed.name in _TEXTS and option == "encoding":
                try:
                    parsed = replace(parsed, encoding=codecs.lookup(value).name)
                    "a".encode(value)  # this raises for a codec that is not for text
                except LookupError:
                    raise WrongOption(f"there is no encoding {value!r}. Some are cp1252, utf-16-le and gbk") from None
            else:
                example = "csv:header=2:sep=;:quoted=no:encoding=cp1252"
                raise WrongOption(
                    f"{text!r} has a wrong option. CSV and TSV take those in {example}; other texts take only encoding"
                )
        return parsed

    def __str__(self) -> str:
        header = "none" if self.header == NO_HEADER else self.header
        options = {"header": header, "sep": self.separator, "quoted": self.quoted, "encoding": self.encoding}
        return self.name + "".join(f":{name}={value}" for name, value in options.items() if value)


def format_of(path: str) -> str | None:
    """The format that a file's name gives. Only its contents tell `json` from `jsonl`."""
    stem, _, ending = path.lower().rpartition(".")
    if ending in CODECS and ending not in _BY_ENDING:
        ending = stem.rpartition(".")[2]
    return _BY_ENDING.get(ending) if stem else None


def is_hidden(path: str) -> bool:
    return bool(_HIDDEN.search(path))


def is_litter(path: str) -> bool:
    return bool(_HIDDEN.search(path) or _LITTER.search(path))


def is_media(path: str) -> bool:
    """Whether a file is a picture, a sound or a film."""
    return (mimetypes.guess_type(path)[0] or "").startswith(("image/", "audio/", "video/"))


def is_beside_items(path: str) -> bool:
    """Whether a file, such as a README, only describes a folder of images or other items."""
    return bool(_BESIDE_ITEMS.search(path))


def is_beside_rows(path: str, has_arrow_files: bool) -> bool:
    """Whether a file only describes a folder of data files, or is a cache that `datasets` keeps among them."""
    if _BESIDE_ROWS.search(path):  # but a camera names a photograph `_DSC0001.JPG`
        return not is_media(path)
    return has_arrow_files and bool(_BESIDE_ARROW.search(path))
