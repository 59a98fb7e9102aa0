# Sourced by the other scripts, from the repository's root.

# For pytest. A file's tests share a pool. Files go in order, as xdist would leave those with one long test to the end.
in_parallel=(--numprocesses=3 --dist=loadfile --no-loadscope-reorder)

# make_environment FOLDER EXTRAS [PACKAGE...]: creates a virtual environment, or brings it up to date, and activates it.
make_environment() {
    local folder=$1 extras=$2 wanted
    shift 2
    wanted="$PWD $extras $* $(cksum < setup.cfg)"
    if [[ $(cat "$folder/installed" 2>/dev/null) != "$wanted" ]]; then
        echo "Setting up $folder with gpupool[$extras]" >&2
        # Cleared, as the CPU and GPU wheels of ONNX Runtime break each other.
        "$(find_python)" -m venv --clear "$folder"
        "$folder/bin/python" -m pip install --quiet --editable ".[$extras]" "$@"
        echo "$wanted" > "$folder/installed"
    fi
    # With this set, every worker would compile the package afresh, and the tests' modules too.
    unset PYTHONDONTWRITEBYTECODE
    export VIRTUAL_ENV="$PWD/$folder" PATH="$PWD/$folder/bin:$PATH" ORT_DISABLE_TELEMETRY=1
}

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "gpupool needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
    echo false
}

# The extra that brings the right ONNX Runtime wheel for this machine.
runtime_extra() {
    if "$(find_python)" -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null; then echo gpu; else echo cpu; fi
}
