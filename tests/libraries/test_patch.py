import os
import pickle

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession

import gpupool
from tests.support import models

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = np.array([1, 2], np.float32)


class Older(InferenceSession):
    """A library's subclass, which is older than any patch, and names its base."""

    def __init__(self, model, **kwargs):
        InferenceSession.__init__(self, model, **kwargs)
        self.runs = 0

    def run(self, *args):
        self.runs += 1
        return InferenceSession.run(self, *args)


def is_pooled(session):
    return isinstance(session, gpupool.InferenceSession)


def test_it_reaches_names_and_subclasses_that_are_older_and_ends_with_its_block(pool):
    with gpupool.patch(pool=pool):
        plain, older = InferenceSession(models.add(1)), Older(models.add(2), providers=[CPU])

        class Newer(ort.InferenceSession):
            pass

        assert is_pooled(Newer(models.add(1)))
    assert is_pooled(plain) and is_pooled(older) and isinstance(plain, InferenceSession) and isinstance(older, Older)
    assert gpupool.submit(plain.run, None, {"x": X}).result()[0].tolist() == [2, 3]
    assert (older.run(None, {"x": X})[0].tolist(), older.runs) == ([3, 4], 1)
    copy = pickle.loads(pickle.dumps(older))
    assert (copy.run(None, {"x": X})[0].tolist(), copy.runs, isinstance(copy, Older)) == ([3, 4], 2, True)
    assert b"onnxruntime.capi" not in pickle.dumps(plain)
    assert pool.apply(lambda: (plain.run(None, {"x": X})[0].tolist(), older.runs)) == ([2, 3], 1)
    binding = ort.IOBinding(plain)
    binding.bind_cpu_input("x", X), binding.bind_output("y"), plain.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [2, 3]
    for kind in (InferenceSession, Older, Newer):
        own = kind(models.add(1), providers=[CPU])
        assert (type(own), own.run(None, {"x": X})[0].tolist()) == (kind, [2, 3])
        assert type(own.io_binding()) is ort.IOBinding


def test_one_batching_serves_models_that_it_fits_and_models_that_it_does_not(pool):
    with gpupool.patch(batching=gpupool.Batching(pad={"x": 0, "mask": 0}, shared=["scales"]), pool=pool):
        fits, unpaddable, fixed = (InferenceSession(models.identity(f"float[{s}]")) for s in ("N,M", "N,2", "1,2"))
    assert fits.why_unbatched() is None
    assert "no dimension of varying size" in unpaddable.why_unbatched()
    assert fixed.why_unbatched()
    assert [each.run(None, {"x": X[None]})[0].tolist() for each in (fits, unpaddable, fixed)] == [[[1, 2]]] * 3


@pytest.mark.parametrize("wrong", [{"providers": CUDA}, {"batching": True}, {"pool": "name"}])
def test_wrong_arguments_are_refused_at_once(wrong):
    with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be"):
        gpupool.patch(**wrong)
    assert not is_pooled(InferenceSession(models.add(1), providers=[CPU]))


@pytest.mark.gpu
def test_providers_override_a_library_that_hard_codes_the_cpu(emulator):
    with gpupool.Pool(env=emulator.env()) as pool:
        with gpupool.patch(pool=pool):
            hard_coded = InferenceSession(models.add(1), providers=[CPU])
            with gpupool.patch([CUDA], pool=pool):
                moved = InferenceSession(models.add(1), providers=[CPU], provider_options=[{}])
        moved.set_providers([CPU])
        assert (hard_coded.get_providers(), moved.get_providers()) == ([CPU], [CUDA, CPU])
        assert [each.run(None, {"x": X})[0].tolist() for each in (hard_coded, moved)] == [[2, 3]] * 2
        assert len(emulator.events("compute")) == 1
    assert os.getpid() not in emulator.initialisers()


def test_a_module_that_patches_gives_one_copy_where_a_worker_imports_it_too(scripts):
    (scripts.folder / "add.onnx").write_bytes(models.add(1))
    library = """
        import sys, gpupool
        gpupool.patch()
        if gpupool.current_worker() is None:
            assert "onnxruntime" not in sys.modules
        import gc, onnxruntime as ort

        session = ort.InferenceSession("add.onnx")
        name = session.get_inputs()[0].name

        def real_sessions():
            return sum(type(each) is ort.InferenceSession for each in gc.get_objects())

        def use():
            return session.run(None, {name: [1]})[0].item(), real_sessions()

        def build():
            own = ort.InferenceSession("add.onnx")
            binding = own.io_binding()
            own.set_providers(["CPUExecutionProvider"])
            return own.run(None, {name: [2]})[0].item(), type(binding) is ort.IOBinding
        """
    scripts.write("library.py", library)
    source = """
        import gpupool, library
        print(*library.use(), *gpupool.shared().apply(library.use), *gpupool.shared().apply(library.build))
        with gpupool.Pool(1, devices="cpu") as other:
            print(*other.apply(library.use))
        """
    env = {"GPUPOOL_PROCESSES": "1", "ORT_DISABLE_TELEMETRY": None}
    assert scripts.run(source, env=env) == ["2.0 0 2.0 1 3.0 True", "2.0 1"]


def own_session(providers, later=None):
    """What a library in a worker does. It gives how often NVIDIA's libraries were preloaded."""
    loads = []
    ort.preload_dlls = lambda: loads.append(1)
    session = ort.InferenceSession(models.add(1), providers=providers)
    if later:
        session.set_providers(later)
    return len(loads), session._enable_fallback


def own_session_that_gets_cuda():
    ort.InferenceSession.get_providers = lambda _: [CUDA, CPU]
    return own_session([CUDA, CPU])


def test_a_librarys_own_session_in_a_gpu_worker_gets_the_gpu_or_fails(driver, pool):
    assert pool.apply(own_session, [[CUDA, CPU]]) == (0, True)  # a CPU worker may use the CPU
    with gpupool.Pool(env=driver.env("0")) as on_gpu:
        assert on_gpu.apply(own_session, [[CPU]]) == (0, True)
        for providers in ([[CUDA, CPU]], [[CPU], [(CUDA, {})]]):
            with pytest.raises(gpupool.StartupError, match=r"(?s)did not start.*has no CUDA.*onnxruntime-gpu"):
                on_gpu.load(own_session, *providers)
        with pytest.raises(ValueError, match="a worker sees only its own GPU"):
            on_gpu.apply(own_session, [[(CUDA, {"device_id": 1})]])
        assert on_gpu.apply(own_session_that_gets_cuda) == (1, False)
