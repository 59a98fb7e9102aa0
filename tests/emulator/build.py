"""Compiles the emulator for the ONNX Runtime wheel that is installed, once for each version of the two."""

import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

COMPILER = os.environ.get("CC", "gcc")
SOURCES = Path(__file__).with_name("src")
CACHE = Path(__file__).parents[2] / ".emulator_cache"

_DRIVER = "libcuda.so.1"
_FLAGS = ["-shared", "-fPIC", "-O3", "-g", "-D_GNU_SOURCE", f"-I{SOURCES}"]
# An entry point has the parameters that CUDA gives it, whether or not it needs them.
_WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"]
_STUB = '__attribute__((weak)) void {symbol}(void) {{ emu_die("{symbol} is not emulated"); }}\n'
# What each library is made of, by its name without the version. Any other holds only stubs.
_PARTS = {
    "libcuda": ["driver/*.c"],
    "libcudart": ["runtime/*.c", "kernels/*.c"],
    "libcublas": ["cublas/*.c"],
    "libcublasLt": ["handles.c"],
    "libcudnn": ["handles.c"],
}


class Libraries(NamedTuple):
    """The folders of the built libraries."""

    driver: Path
    toolkit: Path | None  # the runtime, cuBLAS and the rest; None with the CPU wheel


def cuda_provider() -> Path | None:
    """The CUDA provider's library, which only the GPU wheel has. ONNX Runtime is not imported."""
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent / "capi" / "libonnxruntime_providers_cuda.so"
    return path if path.exists() else None


def libraries(cache: Path = CACHE) -> Libraries:
    """Builds the libraries unless `cache` has them. Any number of processes may call this at once."""
    needs = _needs(cuda_provider())
    folder = cache / _digest(needs)
    cache.mkdir(exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            # The folder gets its name only when it is whole, so a build that was killed is never used.
            unfinished = cache / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            for name, symbols in needs.items():
                _compile(name, symbols, unfinished)
            unfinished.rename(folder)
    return Libraries(folder / "driver", folder / "toolkit" if len(needs) > 1 else None)


def _needs(provider: Path | None) -> dict[str, list[str]]:
    """The NVIDIA libraries that the provider links, with the functions that it takes from each. The driver is first."""
    if provider is None:
        return {_DRIVER: []}
    names = re.findall(r"\[(libcu\w+\.so\.\d+)\]", _output("readelf", "--dynamic", provider))
    imported = _output("nm", "--dynamic", "--undefined-only", "--format=just-symbols", provider).split()
    needs = {_DRIVER: [symbol for symbol in imported if re.fullmatch(r"cu[A-Z]\w*", symbol)]}
    for name in names:
        # The other libraries give their symbols a version, which is the library's own name.
        needs.setdefault(name, [symbol.partition("@")[0] for symbol in imported if symbol.endswith(f"@{name}")])
    return needs


def _digest(needs: dict[str, list[str]]) -> str:
    digest = hashlib.sha256(repr((COMPILER, needs)).encode())
    for path in [Path(__file__), *sorted(SOURCES.rglob("*.[ch]"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(name: str, symbols: list[str], folder: Path) -> None:
    """Builds one library. Each of `symbols` that its sources lack gets a stub, which aborts with its name."""
    target = folder / ("driver" if name == _DRIVER else "toolkit") / name
    target.parent.mkdir(parents=True, exist_ok=True)
    stubs = folder / f"{name}.stubs.c"
    stubs.write_text('#include "device.h"\n' + "".join(_STUB.format(symbol=symbol) for symbol in symbols))
    sources = [path for pattern in _PARTS.get(name.partition(".")[0], []) for path in sorted(SOURCES.glob(pattern))]
    links = ["-pthread", "-lm", f"-Wl,-soname,{name}"]
    if name != _DRIVER:
        links += ["-Wl,--default-symver", f"-L{folder / 'driver'}", f"-l:{_DRIVER}", "-l:libstdc++.so.6"]
    _output(COMPILER, *_FLAGS, *_WARNINGS, "-o", target, stubs, *sources, *links)


def _output(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulator could not be built, as {command[0]} failed:\n{result.stderr}")
    return result.stdout
