"""The checks of `gpupool doctor`, as a resident, so that they run where a model would."""

from collections import Counter

from gpupool import context
from gpupool.description import Finding
from gpupool.model.options import SessionOptions
from gpupool.worker import cuda
from gpupool.worker.onnx import diagnosis, plugins, providers
from gpupool.worker.onnx.engine import RECORD_NODES, Engine

# Without cuDNN, a model with one of these loads, and then fails at its first run. Recurrent operators fail to load.
_NEED_CUDNN = {
    *("Conv", "ConvTranspose", "FusedConv", "BatchNormalization", "InstanceNormalization"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceLogSumExp"),
}


class Doctor:
    def __init__(self) -> None:
        assert context.worker is not None
        self._device, self._no_gpu_reason = context.worker.info.device, context.worker.no_gpu_reason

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
        first, nodes = engine.signature.providers[0], engine.nodes_by_provider()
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
        needing_cudnn = sorted(_NEED_CUDNN.intersection(nodes.get(cuda.CUDA, ())))
        if needing_cudnn and cuda.library_errors([cuda.CUDNN]):
            text = f"The model cannot run, as cuDNN is missing and these operators need it: {', '.join(needing_cudnn)}."
            findings.append(Finding(text, f"pip install {diagnosis.gpu_wheel()}"))
        return findings


def _default_provider() -> str:
    return cuda.CUDA if cuda.has_gpu() else providers.CPU
