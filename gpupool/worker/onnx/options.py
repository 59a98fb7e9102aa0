"""Makes ONNX Runtime's own SessionOptions and RunOptions from gpupool's, and adds the settings that a worker needs."""

import os
from typing import Any

import numpy as np

from gpupool.model.options import Options, RunOptions, SessionOptions
from gpupool.values.tensors import to_ort_value

RECORD_NODES = "session.record_ep_graph_assignment_info"  # with this config entry, a session can list its nodes
GRAPH_ID = "gpu_graph_id"  # the run option that names a graph to capture or replay

_NO_GRAPH = "-1"
_SPINNING = "session.intra_op.allow_spinning"
_SKIP_THE_WAIT = "disable_synchronize_execution_providers"
# The run options that would break graphs, each with its one harmless value.
_BAD_FOR_GRAPHS = {GRAPH_ID: _NO_GRAPH, "memory.enable_memory_arena_shrinkage": ""}


def replay(ort: Any, recorded: Options, kept: list[Any], with_providers: bool) -> Any:
    """ONNX Runtime's own options, with all that was `recorded`.

    ONNX Runtime does not copy initializers. They are added to `kept`, which must live as long as the session.
    """

    def convert(argument: Any) -> Any:
        if isinstance(argument, list):
            return [convert(element) for element in argument]
        if isinstance(argument, np.ndarray):
            argument = to_ort_value(ort, argument)
        if not isinstance(argument, str | int):
            kept.append(argument)
        return argument

    options = ort.RunOptions() if isinstance(recorded, RunOptions) else ort.SessionOptions()
    for name, value in recorded.changed().items():
        its_type = type(getattr(options, name))  # which may be one of ONNX Runtime's own enums
        setattr(options, name, its_type(value))
    for method, args in recorded.calls:
        if with_providers or method != "add_provider":
            getattr(options, method)(*map(convert, args))
    return options


def for_session(ort: Any, recorded: SessionOptions, kept: list[Any], on_cpu: bool, captures: bool) -> Any:
    """The options to build a session with. Added providers are left out, as `providers.py` must check them first."""
    options = replay(ort, recorded, kept, with_providers=False)
    if not options.intra_op_num_threads:
        # An explicit count also stops ONNX Runtime from pinning its threads to cores that others are using.
        options.intra_op_num_threads = int(os.environ.get("ORT_INTRA_OP_NUM_THREADS", 0))
    if on_cpu and _SPINNING not in recorded.config_entries:
        # A spinning thread takes a core from another run. On two cores, not spinning costs a lone run up to a
        # fifth, and gains runs that overlap up to as much. A short spin only moves that trade.
        options.add_session_config_entry(_SPINNING, "0")
    if captures:
        options.enable_mem_pattern = False
        if recorded.config_entries.get(RECORD_NODES) != "1":
            options.add_session_config_entry(RECORD_NODES, "1")
    return options


def for_plain_run(ort: Any, given: Any, has_graphs: bool) -> Any:
    """The options for a run that uses no graph, or None if it needs none. Those that give wrong outputs are refused."""
    if isinstance(given, RunOptions):
        given = replay(ort, given, kept=[], with_providers=False)
    if given is not None and _entry(given, _SKIP_THE_WAIT) not in (None, "0"):
        raise ValueError(f"the run option {_SKIP_THE_WAIT} is refused, as outputs would be read unfinished")
    if not has_graphs:
        return given
    given = given or ort.RunOptions()
    for key, harmless in _BAD_FOR_GRAPHS.items():
        if _entry(given, key) not in (None, harmless):
            raise ValueError(
                f"the run option {key} is refused, as it would break this session's graphs. "
                "Leave it out, or pass graphs=False."
            )
    if _entry(given, GRAPH_ID) is None:
        given.add_run_config_entry(GRAPH_ID, _NO_GRAPH)  # or this run would be captured, and later ones get its outputs
    return given


def _entry(run_options: Any, key: str) -> str | None:
    try:
        return str(run_options.get_run_config_entry(key))
    except RuntimeError:
        return None
