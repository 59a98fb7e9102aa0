"""The checks of `gpupool doctor`, as a resident, so that they run where a model would."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import context
from gpupool.description import Finding
from gpupool.model.interface import NodeArg, element_dtype
from gpupool.model.options import SessionOptions
from gpupool.worker import cuda
from gpupool.worker.onnx import diagnosis, plugins, providers
from gpupool.worker.onnx.engine import Engine
from gpupool.worker.onnx.options import RECORD_NODES

_MADE_UP_SIZES = (2, 64)  # for a first axis, and for any other, whose size the model leaves open


class Doctor:
    """Examines the worker that it is loaded in: its device, its ONNX Runtime, and how a model loads there."""

    def __init__(self) -> None:
        assert context.worker is not None
        self._device, self._no_gpu_reason = context.worker.setup.device, context.worker.setup.no_gpu_reason

    def device(self) -> Finding:
        if self._device == "cpu":
            return Finding(f"Workers will use the CPU: {self._no_gpu_reason}.")
        return Finding(f"{self._device} is {cuda.gpu_name()}.")

    def runtime(self, provider: str | None) -> list[Finding]:
        ort = diagnosis.import_onnxruntime()
        if isinstance(ort, Finding):
            return [ort]
        provider = provider or _default_provider()
        plugins.register_all(ort, [provider])
        return list(diagnosis.examine(ort, provider))

    def model(self, path: str, provider: str | None) -> list[Finding]:
        options = SessionOptions()
        options.add_session_config_entry(RECORD_NODES, "1")
        ort = diagnosis.import_onnxruntime()
        try:
            engine = Engine(path, options, {provider: {}} if provider else {}, graphs=False)
        except Exception as error:
            causes = [] if isinstance(ort, Finding) else diagnosis.causes(ort, provider or _default_provider(), error)
            if not causes:
                raise
            return [Finding(f"The model did not load: {str(error).splitlines()[0]}", causes[0].fix)]
        first = engine.signature.providers[0]
        nodes: dict[str, list[str]] = {}  # the operators that each provider runs
        for part in engine.session.get_provider_graph_assignment_info():
            nodes.setdefault(part.ep_name, []).extend(node.op_type for node in part.get_nodes())
        counts = ", ".join(f"{len(kinds)} on {name}" for name, kinds in nodes.items())
        findings = [Finding(f"The model loads. Its nodes: {counts}.")]
        if first != providers.CPU and providers.CPU in nodes:
            kinds = ", ".join(f"{kind} ({count})" for kind, count in Counter(nodes[providers.CPU]).most_common())
            findings.append(
                Finding(
                    f"These nodes land on the CPU: {kinds}.",
                    "Arithmetic on shapes belongs there. Any other node costs a copy each way: export the model "
                    f"with an opset and types that {first} supports.",
                    is_fatal=False,
                )
            )
        if first == cuda.CUDA and cuda.library_errors([cuda.CUDNN]):
            findings.append(_try_without_cudnn(engine))
        return findings


def _try_without_cudnn(engine: Engine) -> Finding:
    """Runs the model once, as an operator may need cuDNN for some axes and not for others."""
    fix = f"pip install {diagnosis.gpu_wheel()}"
    try:
        engine.run(list(engine.output_types), {arg.name: _made_up(arg) for arg in engine.signature.inputs})
    except Exception as error:
        problem = str(error).splitlines()[0]
        if "cudnn" in problem.lower():
            return Finding(f"The model cannot run, as it needs cuDNN: {problem}", fix)
        return Finding(f"The model may need cuDNN. It refused made-up inputs: {problem}", fix, is_fatal=False)
    return Finding("The model runs without cuDNN, on made-up inputs.")


def _made_up(arg: NodeArg) -> NDArray[Any]:
    shape = [size if isinstance(size, int) else _MADE_UP_SIZES[axis > 0] for axis, size in enumerate(arg.shape)]
    return np.ones(shape, element_dtype(arg.type))


def _default_provider() -> str:
    return cuda.CUDA if cuda.has_gpu() else providers.CPU
