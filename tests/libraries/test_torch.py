"""PyTorch's tensors as arguments and results. No GPU is used: a subclass stands in for a CUDA tensor."""

import warnings

import numpy as np
import pytest

import gpupool
from tests.support import models

with warnings.catch_warnings(action="ignore"):
    torch = pytest.importorskip("torch")

TABLE = torch.arange(60_000.0).reshape(3, 4, 50, 100)
TENSORS = {
    "small": torch.tensor([1, 2]),
    "large": TABLE,
    "scalar": torch.tensor(True),
    "empty": torch.empty(0, 3, dtype=torch.bfloat16),
    "row": TABLE[1],
    "strided": TABLE[:, ::2, :, 3],
    "transposed": TABLE[0, 0].T,
    "channels_last": TABLE.contiguous(memory_format=torch.channels_last),
    "expanded": torch.tensor([1.0, 2]).expand(3, 2),
    "bfloat16": TABLE.bfloat16()[1:, :, ::3],
    "float8": torch.tensor(1.5).to(torch.float8_e4m3fn),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "leaf": torch.ones(3, 2).T.requires_grad_(),
    "parameter": torch.nn.Parameter(torch.ones(5000)),
}


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    with gpupool.Pool(1, devices="cpu") as pool:
        yield pool


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_as_a_copy_with_only_its_own_elements(pool, name):
    tensor, values = TENSORS[name], TENSORS[name].tolist()
    for copy in (pool.apply(lambda x: x, [tensor]), pool.apply(lambda x: x, [{"key": tensor}])["key"]):
        assert (type(copy), copy.dtype, copy.shape) == (type(tensor), tensor.dtype, tensor.shape)
        assert (copy.tolist(), copy.requires_grad, copy.is_leaf) == (values, tensor.requires_grad, True)
        assert copy.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
        if name in ("transposed", "channels_last"):
            assert copy.stride() == tensor.stride()
        copy.detach().zero_()
        assert tensor.tolist() == values


def test_other_kinds_of_tensor_keep_what_they_have(pool):
    labelled = torch.ones(2)
    labelled.label = "mine"
    sparse, meta = torch.eye(3).to_sparse(), torch.empty(2, device="meta")
    assert pool.apply(lambda x: x, [labelled]).label == "mine"
    with warnings.catch_warnings(action="ignore"):
        first, second, sparse_copy, meta_copy = pool.apply(lambda *each: each, [labelled, labelled, sparse, meta])
    assert first is second and torch.equal(sparse_copy.to_dense(), torch.eye(3)) and meta_copy.is_meta


def test_a_module_keeps_its_tied_weights_and_can_be_trained(pool):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight

    def step(model):
        model(torch.ones(64)).sum().backward()
        return model[0].weight is model[1].weight, model[0].weight.grad

    is_tied, gradient = pool.apply(step, [model])
    assert is_tied and torch.allclose(gradient, step(model)[1], atol=1e-5)


def test_a_tensor_on_a_device_arrives_on_the_cpu(pool):
    def make():
        class OnDevice(torch.Tensor):
            device = torch.device("cuda", 0)

            def numpy(self):
                raise TypeError("it is on a GPU")

            def cpu(self):
                return self.as_subclass(torch.Tensor) + 1

        return torch.ones(2).as_subclass(OnDevice)

    for copy in (pool.apply(make), pool.apply(lambda: [make()])[0]):
        assert (type(copy), copy.device.type, copy.tolist()) == (torch.Tensor, "cpu", [2, 2])


@pytest.mark.parametrize(("onnx_type", "dtype"), [("float", torch.float32), ("bfloat16", torch.bfloat16)])
def test_a_session_takes_tensors(pool, onnx_type, dtype):
    (y,) = pool.session(models.identity(f"{onnx_type}[N]")).run(None, {"x": torch.full([9000], 1.5, dtype=dtype)})
    assert np.array_equal(y.astype("f4"), np.full(9000, 1.5))


def test_a_modules_mode_and_type_reach_every_worker_and_their_replacements():
    def build():
        return torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.PReLU())

    with gpupool.Pool(2, devices="cpu", maxtasksperchild=2) as pool:
        net = pool.load(build)
        assert net.eval().to(torch.float64) is net
        ones = torch.ones(50, dtype=torch.float64)
        assert all(result.equal(ones) for result in [net(ones) for _ in range(5)])
