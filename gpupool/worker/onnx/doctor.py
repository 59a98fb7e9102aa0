"""The checks of `gpupool doctor`, as a resident, so that they run where a model would."""

from collections import Counter

from gpupool import context
from gpupool.description import Finding
from gpupool.model.options import SessionOptions
from gpupool.worker import cuda
from gpupool.worker.onnx import providers
from gpupool.worker.onnx.engine import Engine


class Doctor:
    def __init__(self) -> None:
        assert context.worker is not None
        self._device, self._no_gpu_reason = context.worker.info.device, context.worker.no_gpu_reason

    def device(self) -> Finding:
        if self._device == "cpu":
            return Finding(f"Workers will use the CPU: {self._no_gpu_reason}.")
        return Finding(f"{self._device} is {cuda.gpu_name()}.")

    def runtime(self, provider: str | None) -> list[Finding]:
        ort = providers.import_onnxruntime()
        if isinstance(ort, Finding):
            return [ort]
        provider = provider or (cuda.CUDA if cuda.has_gpu() else providers.CPU)
        providers.register_plugins(ort, [provider])
        return list(providers.examine(ort, provider, self._no_gpu_reason))

    def model(self, path: str, provider: str | None) -> list[Finding]:
        options = SessionOptions()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        engine = Engine(path, options, {provider: {}} if provider else {}, graphs=False)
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
        return findings
