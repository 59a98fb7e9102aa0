"""Merging, padding, buckets and splitting give the answers of plain runs, or do not happen."""

import importlib.metadata
import os
import re
import time
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

import gpupool
from gpupool import Batching
from gpupool.batching.layout import ROWS, WHOLE
from gpupool.batching.options import UnaskedBatching
from gpupool.values.payloads import Merged
from gpupool.worker.onnx.comparing import Columns, difference
from gpupool.worker.onnx.merger import by_call
from gpupool.worker.onnx.session import LocalSession
from tests.model.resnet import resnet_50
from tests.support import models
from tests.support.processes import wait_until
from tests.support.properties import examples
from tests.support.wheels import needs_cuda_graphs

CONSTANTS = """<int64[1] rows = {0}, int64[1] along = {1}, int64 first = {0}, int64 second = {1}, int64[1] back = {-1},
    int64[1] far = {-99999}, float zero = {0}, float one = {1}, float high = {0.9}, float[4] table = {0, 1, 10, 100},
    int64[1] last = {2}, float[4] box = {500, 520, 600, 640}, float[1,1,3] kernel = {0.5, 1, -0.7}>"""
ROWS_OF_FLOATS = "(float[N,L] x) => (float[N,L] y)"
MASKED = "(float[N,L] x, float[N,L] mask) => (bool[N] y)"
MASKED_SUM = "kept = Mul(x, mask) sum = ReduceSum<keepdims=0>(kept, along)"
# Four large coordinates, and then a column of scores.
BOXED = "nothing = Mul({x}, zero) corners = Add(nothing, box) y = Concat<axis=1>(corners, {x})"
# Quiet rows never meet, and the graph's shapes do not show that loud ones do.
LOUD_ROWS_MEET = "flipped = Slice(x, back, far, rows, back) size = Abs(flipped) peak = Max(size, one) y = Div(x, peak)"
# The rows in reverse order, by operators in which the graph's reader sees nothing.
FLIPPED_UNSEEN = """{y}s = Shape({x}) {y}n = Gather({y}s, first) {y}i = Range(first, {y}n, second)
    {y}r = Slice({y}i, back, far, rows, back) {y} = Gather({x}, {y}r)"""
# Rows meet only where one holds 7 exactly, which no proof tries.
SEVENS_MEET = f"""{FLIPPED_UNSEEN.format(x="x", y="flipped")} seven = Constant<value=float {{7}}>()
    is_seven = Equal(flipped, seven) extra = Cast<to=1>(is_seven) y = Add(x, extra)"""


def graph(body, signature=ROWS_OF_FLOATS):
    return models.model_bytes(f"g {signature} {CONSTANTS} {{ {body} }}")


def plain(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return ort.InferenceSession(model, options)


def local(model, kind=Batching, **options):
    quiet = gpupool.SessionOptions()
    quiet.log_severity_level, quiet.intra_op_num_threads = 3, 1
    return LocalSession(model, quiet, batching=kind(**options))


def run_batch(session, feeds, names=None):
    """The outputs of each call, and whether they came from one run."""
    if session.merger is None:
        return [session.run(names, feed) for feed in feeds], False
    ran = session._runs.run(session._runs.prepare([(names, feed) for feed in feeds]))
    return by_call(ran), isinstance(ran, Merged)


def merges_rightly(session, reference, feeds):
    """Requires the answers of plain runs, and says whether they came from one run."""
    outputs, is_merged = run_batch(session, feeds)
    for feed, got in zip(feeds, outputs, strict=True):
        for ours, theirs in zip(got, reference.run(None, feed), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-3, atol=1e-3)
    return is_merged


def rows_of(*values, lengths=(3,), mask=False):
    sizes = [(1, lengths[place % len(lengths)]) for place in range(len(values))]
    feeds = [{"x": np.full(size, value, "f4")} for size, value in zip(sizes, values, strict=True)]
    return [feed | {"mask": np.ones_like(feed["x"])} for feed in feeds] if mask else feeds


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module, module_emulator):
    with gpupool.Pool(env=module_emulator.env()) as pool:
        yield pool


# Structure


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Abs(x) top = ReduceMax<keepdims=0>(a) peak = Max(top, one) y = Div(x, peak)", "ReduceMax node 'top'"),
        ("y = Softmax<axis=0>(x)", "Softmax node 'y'"),
        ("y = CumSum(x, first)", "CumSum node 'y'"),
        ("t = Transpose(x) square = MatMul(x, t) y = MatMul(square, x)", "MatMul node 'square'"),
        ("s = Shape(x) n = Gather(s, first) count = Cast<to=1>(n) y = Div(x, count)", "Div node 'y'"),
        ("q, scale, point = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, point)", "dynamically quantised"),
        ("noise = RandomNormalLike(x) y = Add(x, noise)", "is random, from its RandomNormalLike node"),
        (
            """always = Less(zero, one) y = If(always) <
                then_branch = a () => (float[N,L] z) { mean = ReduceMean(x) z = Sub(x, mean) },
                else_branch = b () => (float[N,L] z) { z = Neg(x) }>""",
            "ReduceMean node 'mean'",
        ),
    ],
    ids=range(8),
)
def test_a_graph_that_mixes_rows_is_found_out_at_load(body, reason):
    assert reason in local(graph(body)).why_unbatched()


@pytest.mark.parametrize(
    "body",
    [
        "head = Gather(x, first) width = Shape(head) all = Concat<axis=0>(back, width) y = Reshape(x, all)",
        "s = Shape(x) n = Gather(s, second) count = Cast<to=1>(n) y = Div(x, count)",
        "k = CastLike(one, x) y = Add(x, k)",
    ],
)
def test_reading_a_shape_or_a_type_mixes_nothing(body):
    assert merges_rightly(local(graph(body)), plain(graph(body)), rows_of(1, 2, 3))


def test_only_the_calls_that_ask_for_an_output_that_mixes_run_singly():
    body = "y = Neg(x) mean = ReduceMean(x, rows) z = Sub(x, mean)"
    session = local(graph(body, "(float[N,L] x) => (float[N,L] y, float[N,L] z)"))
    assert [run_batch(session, rows_of(1, 2), [name])[1] for name in "yz"] == [True, False]


# Neighbours


@pytest.mark.parametrize("first_batch", [(0.1, 0.2, 0.3), (0, 0, 0), (-5, -6, -7)])
@pytest.mark.parametrize(
    ("kind", "ending"), [("float", "Identity(z)"), ("float", "Relu(z)"), ("bool", "Greater(z, high)")]
)
def test_rows_that_meet_only_when_one_is_loud_never_merge(first_batch, kind, ending):
    body = LOUD_ROWS_MEET.replace(
        "flipped = Slice(x, back, far, rows, back)", FLIPPED_UNSEEN.format(x="x", y="flipped")
    )
    model = graph(f"{body.replace('y =', 'z =')} y = {ending}", f"(float[N,L] x) => ({kind}[N,L] y)")
    session, reference = local(model), plain(model)
    assert session.why_unbatched() is None
    assert not merges_rightly(session, reference, rows_of(*first_batch))
    assert "changed when another row of the batch did" in session.why_unbatched()
    assert not session.merger.verdict.used


def test_a_model_in_another_format_is_proved_by_its_runs(tmp_path):
    for name, body, merges in (("own", "y = Neg(x)", True), ("mixed", "y = Softmax<axis=0>(x)", False)):
        options = ort.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / f"{name}.ort"), 3
        reference = ort.InferenceSession(graph(body), options)
        assert merges_rightly(local(options.optimized_model_filepath), reference, rows_of(1, 2, 3)) == merges


def test_random_outputs_that_the_graph_does_not_show_are_found_by_running():
    session = local(graph("half = Constant<value=float {0.5}>() on = Less(zero, one) y = Dropout(x, half, on)"))
    assert not run_batch(session, rows_of(1, 2, lengths=[64]))[1]
    assert "its outputs are random" in session.why_unbatched()


def test_a_device_that_rounds_differently_each_time_may_still_merge():
    session, random = local(graph("y = Neg(x)")), np.random.default_rng(0)
    run = session._engine.run

    def unsteady(*args, **kwargs):
        return [(y * random.uniform(1, 1 + 1e-6, y.shape)).astype("f4") for y in run(*args, **kwargs)]

    with mock.patch.object(session._engine, "run", unsteady):
        assert run_batch(session, rows_of(1, 2, lengths=[64]))[1]


def test_a_bad_first_call_only_delays_the_proof():
    model = graph("y = Gather(table, x)", "(int64[N,L] x) => (float[N,L] y)")
    session, (bad, *good) = local(model), [{"x": np.array([[n]])} for n in (99, 2, 3)]
    with pytest.raises(Exception, match="out of data bounds"):
        run_batch(session, [bad, *good])
    assert merges_rightly(session, plain(model), good)


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[unk__214,3] x) => (float[unk__215,?] y)", "s = Shape(x) r = Reshape(x, s) y = Neg(r)"),
        ("(float[?,?] x) => (float[?,?] y)", "y = Transpose(x)"),
    ],
)
def test_the_axis_of_rows_is_found_where_the_model_does_not_name_it(signature, body):
    model = graph(body, signature)
    assert merges_rightly(local(model), plain(model), rows_of(1, 2, 3))


def test_axes_that_are_all_called_a_question_mark_need_not_be_equal():
    model = onnx.load_from_string(graph("y = Neg(x)", "(float[N,H,W] x) => (float[N,H,W] y)"))
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    feeds, model = [{"x": np.full((1, 2, 5), n, "f4")} for n in range(3)], model.SerializeToString()
    assert merges_rightly(local(model), plain(model), feeds)


@pytest.mark.parametrize(
    ("output", "body", "reason"),
    [
        ("float[?] y", "y = Reshape(x, back)", "no one axis of rows"),
        ("int64[2,?] y", "y = NonZero(x)", "may depend on the inputs' values"),
    ],
)
def test_an_output_that_cannot_be_cut_into_rows_runs_singly(output, body, reason):
    model = graph(body, f"(float[N,L] x) => ({output})")
    assert not merges_rightly(session := local(model), plain(model), rows_of(1, 2, 3))
    assert reason in session.why_unbatched()


def test_resnet_50_batches_with_its_label_even_in_a_job():
    model = resnet_50()
    feeds = [{"image": np.random.default_rng(seed).normal(size=(1, 3, 64, 64)).astype("f4")} for seed in range(3)]
    assert merges_rightly(local(model, UnaskedBatching), plain(model), feeds)


@pytest.mark.parametrize(("part", "width"), [("rec", 96), ("cls", 192)])
def test_rapidocrs_recogniser_and_classifier_batch(part, width):
    folder = importlib.metadata.distribution("rapidocr").locate_file("rapidocr/models")
    (model,) = map(str, folder.glob(f"*_{part}_*.onnx"))
    lines = [{"x": np.random.default_rng(seed).uniform(-1, 1, (1, 3, 48, width)).astype("f4")} for seed in range(2)]
    assert merges_rightly(local(model, max_batch=2), plain(model), lines)


def test_magikas_model_batches():
    """Its output is a softmax in which most classes are all but impossible."""
    (model,) = importlib.metadata.distribution("magika").locate_file("magika/models").glob("*/model.onnx")
    files = [Path(module.__file__).read_bytes() for module in (os, np, pytest, onnx, gpupool, mock, ort)]
    feeds = [{"bytes": np.resize(np.frombuffer(data, "u1"), (1, 2048)).astype("i4")} for data in files]
    assert merges_rightly(local(str(model)), plain(str(model)), feeds)


# Labels in a job


FEATURES = "(float[N,4] x) => "
HIDDEN = "s = Shape(x) flat = Reshape(x, back) h = Reshape(flat, s)"  # the graph shows nothing of h
TREE = """y, odds = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s=[0, 1], nodes_treeids=[0, 0, 0],
    nodes_nodeids=[0, 1, 2], nodes_featureids=[0, 0, 0], nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_values=[0.5, 0.0, 0.0], nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], class_treeids=[0, 0],
    class_nodeids=[1, 2], class_ids=[0, 1], class_weights=[1.0, 1.0]>(x)"""
BEST = "ArgMax<axis=1, keepdims=0>"


@pytest.mark.parametrize(
    ("outputs", "body", "asked", "obstacle"),
    [
        ("int64[N] y", TREE, None, None),
        ("int64[N] y", f"a = Mul(x, table) b = Relu(a) c = Add(b, x) d = Softmax(c) y = {BEST}(d)", None, None),
        ("int64[N] y, float[N,4] z", f"{HIDDEN} z = Neg(h) y = {BEST}(z)", None, None),
        ("int64[N] y, float[N,4] z", f"{HIDDEN} z = Neg(h) y = {BEST}(h)", ["z"], None),
        ("int64[N] y, float[N,4] z", f"{HIDDEN} z = Neg(h) y = {BEST}(z)", ["y"], "Reshape"),
        ("int64[N] y, float[N,4] z", f"{HIDDEN} z = Neg(x) y = {BEST}(h)", None, "Reshape"),
        ("int64[N] y", f"{FLIPPED_UNSEEN.format(x='x', y='f')} a = Add(x, f) y = {BEST}(a)", None, "node 'fn'"),
        ("float[N,4] y", f"{HIDDEN} a = Softmax(h) y = Round(a)", None, "Reshape"),
    ],
    ids=range(8),
)
def test_unasked_a_label_is_batched_only_if_the_graph_shows_that_it_is_made_row_by_row(outputs, body, asked, obstacle):
    model = graph(body, f"{FEATURES}({outputs})")
    session = local(model, UnaskedBatching, outputs=asked)
    assert run_batch(session, rows_of(0.2, 0.9, lengths=[4]), asked)[1] == (obstacle is None)
    assert obstacle is None or re.search(f"'y' is a label.*{obstacle}", session.why_unbatched())
    assert local(model).why_unbatched() is None


@pytest.mark.parametrize(
    "step", ["Slice(h, back, far, rows, back)", "Softmax<axis=0>(h)", "CumSum(h, first)", "ReduceMax(h, rows)"]
)
def test_a_label_is_never_batched_after_a_step_along_an_axis_that_may_be_the_rows(step):
    body = f"s = Shape(x) unknown = Abs(s) h = Reshape(x, unknown) a = {step} b = Add(a, x) y = Greater(b, high)"
    reason = local(graph(body, "(float[N,L] x) => (bool[N,L] y)")).why_unbatched()
    assert re.search("'y' is a label, and its .* node 'a' may work across the rows", reason)


@pytest.mark.parametrize("batch", [None, 8])
def test_a_job_batches_a_label_that_the_graph_cannot_vouch_for_only_if_asked(tmp_path, capfd, batch):
    pytest.importorskip("pyarrow")
    (tmp_path / "model.onnx").write_bytes(graph(f"{HIDDEN} y = {BEST}(h)", f"{FEATURES}(int64[N] y)"))
    (tmp_path / "places.txt").write_text("0\n1\n2\n3\n" * 10)
    paths = tmp_path / "model.onnx", tmp_path / "places.txt", tmp_path / "out"
    options = {"devices": "cpu", "processes": 1, "batch": batch, "progress": True}
    gpupool.run_job(*paths, preprocess=lambda line: {"x": np.eye(4)[int(line)]}, **options)
    assert gpupool.read_job(tmp_path / "out").sort_by("index")["y"].to_pylist() == [0, 1, 2, 3] * 10
    said = re.search("Items run one at a time, as its output 'y' is a label.*pass --batch", capfd.readouterr().err)
    assert bool(said) == (batch is None)


# What counts as rounding


def differs(got, expected, on_cpu=True, dtype="f4", earlier=()):
    columns = Columns([(ROWS, WHOLE)])
    for row in earlier:
        columns.note([np.array([row], dtype)])
    return difference([np.array([got], dtype)], [np.array([expected], dtype)], on_cpu, columns) is not None


@pytest.mark.parametrize(("on_cpu", "dtype"), [(True, "f4"), (False, "f4"), (False, "f2")])
@pytest.mark.parametrize("others", [[500, 520, 600, 640], [-6e4] * 4, [-np.inf, np.nan, 900]], ids=range(3))
def test_large_values_excuse_no_error_in_a_score_beside_them(others, on_cpu, dtype):
    rounded = np.nextafter(np.array(others, dtype), np.array(others, dtype) * 1.01)
    assert not differs([*rounded, 0.5], [*others, 0.5], on_cpu, dtype, [[*others, 0.7]])
    assert differs([*rounded, 0.3], [*others, 0.5], on_cpu, dtype, [[*others, 0.7]])


def test_a_tiny_gap_is_rounding_in_a_softmax_but_not_where_all_values_are_tiny():
    assert not differs([1, 2e-9, 1e-12, 1e-15, 0], [1, 1e-9, 1e-12, 1e-15, 0])
    assert differs([2e-9, 1e-12, 1e-15, 0], [1e-9, 1e-12, 1e-15, 0])


def test_a_value_near_zero_is_judged_by_the_usual_size_of_its_column():
    assert not differs([3e-6], [1e-6], earlier=[[4], [-7]])
    assert differs([3e-6], [1e-6], earlier=[[4e-6], [-7e-6]])


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_number_never_matches_what_is_none(odd):
    assert differs([1, odd], [1, 2]) and differs([1, 2], [1, odd]) and not differs([1, odd], [1.000001, odd])


def test_the_coarse_rounding_of_a_wide_and_sparse_output_is_not_taken_for_a_fault():
    """These are features after a ReLU, with the error of TF32's ten bits. Many columns are nearly always 0."""
    random = np.random.default_rng(0)
    for _ in range(50):
        exact, other = random.normal(-0.5, 1, (2, 2048))
        rounded = exact + random.normal(0, 1e-3, 2048)
        assert not differs(rounded.clip(0), exact.clip(0), on_cpu=False, earlier=[other.clip(0)])


# Padding


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[N,L] x) => (bool[N] y)", "m = ReduceMean<keepdims=0>(x, along) y = Greater(m, high)"),
        ("(float[N,L] x) => (bool[N] y)", "m = ReduceMin<keepdims=0>(x, along) y = Greater(m, high)"),
        (
            "(float[N,L] x) => (float[N] y)",
            "m = ReduceMin<keepdims=0>(x, along) b = Greater(m, high) y = Cast<to=1>(b)",
        ),
        ("(float[N,L] x) => (float[N] y)", "y = ReduceMax<keepdims=0>(x, along)"),
        ("(float[N,L] x) => (int64[N] y)", "y = ArgMax<axis=1, keepdims=0>(x)"),
        (
            MASKED,
            f"{MASKED_SUM} s = Shape(x) n = Gather(s, second) l = Cast<to=1>(n) m = Div(sum, l) y = Less(m, high)",
        ),
        (MASKED, "kept = Mul(x, mask) m = ReduceMean<keepdims=0>(kept, along) y = Greater(m, high)"),
    ],
    ids=range(7),
)
def test_padding_that_the_first_calls_do_not_show_is_not_used_and_equal_lengths_still_merge(signature, body):
    model, mask = graph(body, signature), signature == MASKED
    session, reference = local(model, pad={"x": 0, "mask": 0} if mask else {"x": 0}), plain(model)
    for values in ((0.2, 0.3, 0.4, 0.5), (0.95, -1, -2, 0.95)):
        assert not merges_rightly(session, reference, rows_of(*values, lengths=(2, 5), mask=mask))
    assert merges_rightly(session, reference, rows_of(0.95, -1, mask=mask))
    assert session.merger.verdict.used == {"merging"}


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        (MASKED.replace("bool", "float"), f"{MASKED_SUM} n = ReduceSum<keepdims=0>(mask, along) y = Div(sum, n)"),
        # Exporters turn a mask into flags like this, which makes no label of the output.
        (
            MASKED.replace("bool", "float"),
            "off = Sub(one, mask) b = Cast<to=9>(off) kept = Where(b, zero, x) y = ReduceSum<keepdims=0>(kept, along)",
        ),
        ("(float[N,L] x) => (float[N] y)", "y = ReduceSum<keepdims=0>(x, along)"),
    ],
    ids=range(3),
)
def test_harmless_padding_is_used(signature, body):
    model, mask = graph(body, signature), "mask" in signature
    session = local(model, pad={"x": 0, "mask": 0} if mask else {"x": 0})
    for values in ((0.2, 0.3, 0.4), (0.95, -1, 0.95)):
        assert merges_rightly(session, plain(model), rows_of(*values, lengths=(2, 5), mask=mask))


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("bool[N,L] y", "y = Greater(x, high)"),
        ("float[N] y", "sum = ReduceSum<keepdims=0>(x, along) y = Round(sum)"),
        ("float[N,4] y", "m = ReduceMean(x, along) tiny = Div(m, box) y = Add(tiny, box)"),
    ],
    ids=["a flag", "a rounded float", "a mean that rounding hides"],
)
def test_a_label_and_what_depends_on_the_padded_length_are_never_padded(output, body):
    model = graph(body, f"(float[N,L] x) => ({output})")
    assert not merges_rightly(local(model, pad={"x": 0}), plain(model), rows_of(0.1, 0.2, 0.3, lengths=(2, 5)))


@pytest.mark.parametrize("ending", ["y = Round(sum)", "best = ArgMax<axis=1>(sum) y = Cast<to=1>(best)"], ids=range(2))
def test_a_float_is_known_as_a_label_after_an_operator_that_hides_its_type(ending):
    body = f"g = com.microsoft.Gelu(x) sum = ReduceSum(g, along) {ending}"
    text = f"g (float[N,L] x) => (float[N,1] y) {CONSTANTS} {{ {body} }}"
    model = models.model(text, '"": 18, "com.microsoft": 1').SerializeToString()
    assert not merges_rightly(local(model, pad={"x": 0}), plain(model), rows_of(0.1, 0.2, 0.3, lengths=(2, 5)))
    assert "'y' is a label" in local(model, UnaskedBatching).why_unbatched()


def test_a_wrong_score_beside_large_coordinates_is_found_by_running():
    body = f"t = Tanh(x) score = ReduceMin(t, along) {BOXED.format(x='score')}"
    model = graph(body, "(float[N,L] x) => (float[N,5] y)")
    session = local(model, pad={"x": 0})
    assert session.merger.forms.layout.can_pad(None)
    assert not merges_rightly(session, plain(model), rows_of(0.1, 0.2, 0.3, lengths=(6, 7)))


def sum_of_frames(stride, place):
    """Each whole window is a frame, which counts if the mask is set at `place` in it. Slices hide this stride.

    So padding adds a frame to a row that ends inside a window, past that place.
    """
    numbers = {"step": stride, "end": 1 - stride, "mark": place, "mark_end": place + 1 - stride}
    constants = " ".join(f"{name} = Constant<value_ints=[{number}]>()" for name, number in numbers.items())
    body = f"""{constants} frames = Slice(x, rows, end, along, step) marks = Slice(mask, mark, mark_end, along, step)
        kept = Mul(frames, marks) y = ReduceSum(kept, along)"""
    return graph(body, "(float[N,L] x, float[N,L] mask) => (float[N,1] y)")


def random_rows(lengths, mask=False):
    feeds = [{"x": np.random.default_rng(n).normal(size=(1, n)).astype("f4")} for n in lengths]
    return [feed | {"mask": np.ones_like(feed["x"])} for feed in feeds] if mask else feeds


@pytest.mark.parametrize("stride", [2, 3, 8, 32])
def test_a_stride_is_found_out_although_the_first_lengths_are_multiples_of_it(stride):
    model = sum_of_frames(stride, 0)
    session, reference = local(model, pad={"x": 0, "mask": 0}), plain(model)
    assert session.merger.forms.layout.can_pad(None)
    assert not merges_rightly(session, reference, random_rows([2 * stride, 4 * stride], mask=True))
    assert session.merger.refusal is None


@pytest.mark.parametrize("stride", [32, 64, 160])
def test_a_long_stride_is_found_out_although_only_its_later_remainders_go_wrong(stride):
    model = sum_of_frames(stride, stride // 2)
    session, reference = local(model, pad={"x": 0, "mask": 0}), plain(model)
    for length in (4 * stride, 5 * stride - 16, 4 * stride + 2, 5 * stride - 14):  # in pairs of one remainder of 16
        merges_rightly(session, reference, random_rows([length, 8 * stride], mask=True))
    assert session.merger.refusal is None


@pytest.mark.parametrize("is_readable", [True, False], ids=["onnx", "ort"])
def test_a_strided_window_is_never_padded_as_it_may_go_wrong_at_one_remainder_in_many(tmp_path, is_readable):
    """A frame counts if the last value but one of its window is real, so only a length of 160n - 1 goes wrong."""
    weights = [int(place == 158) for place in range(160)]
    body = f"""a = Unsqueeze(x, along) b = Unsqueeze(mask, along)
        late = Constant<value=float[1,1,160] {{{str(weights)[1:-1]}}}>()
        frames = MaxPool<kernel_shape=[160], strides=[160]>(a) marks = Conv<strides=[160]>(b, late)
        kept = Mul(frames, marks) y = ReduceSum<keepdims=0>(kept, last)"""
    model, options = graph(body, "(float[N,L] x, float[N,L] mask) => (float[N,1] y)"), ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    reference = ort.InferenceSession(model, options)
    session = local(model if is_readable else options.optimized_model_filepath, pad={"x": 0, "mask": 0})
    for length in (463, 479):  # which leave one remainder of 16, so that no spot check would take the second
        assert not merges_rightly(session, reference, random_rows([length, 640], mask=True))
    assert merges_rightly(session, reference, random_rows([479, 479], mask=True))


def test_a_stride_along_another_axis_or_in_another_input_does_not_prevent_padding():
    body = """pooled = MaxPool<kernel_shape=[2, 1], strides=[2, 1]>(x)
        small = MaxPool<kernel_shape=[2], strides=[2]>(image) brightest = ReduceMax(small, last)
        sum = ReduceSum<keepdims=0>(pooled, back) y = Add(sum, brightest)"""
    model = graph(body, "(float[N,1,4,L] x, float[N,1,W] image) => (float[N,1,2] y)")
    feeds = [{"x": np.ones((1, 1, 4, n), "f4"), "image": np.full((1, 1, 6), n, "f4")} for n in (3, 5)]
    assert merges_rightly(local(model, pad={"x": 0}), plain(model), feeds)


def test_a_length_with_a_new_remainder_is_checked_before_its_answer_is_used():
    """This model's fault is at the length 63, which the proof does not reach."""
    body = f"""{MASKED_SUM} n = ReduceSum<keepdims=0>(mask, along) period = Constant<value=float {{64}}>()
        rest = Mod<fmod=1>(n, period) top = Sub(period, one) off = Sub(rest, top)
        size = Abs(off) near = Sub(one, size) is_one = Relu(near)
        lowest = ReduceMin<keepdims=0>(mask, along) error = Mul(is_one, lowest) y = Add(sum, error)"""
    model = graph(body, MASKED.replace("bool", "float"))
    session, reference = local(model, pad={"x": 0, "mask": 0}), plain(model)
    assert merges_rightly(session, reference, random_rows([20, 30], mask=True))
    assert not merges_rightly(session, reference, random_rows([20, 63, 66], mask=True))


@pytest.mark.parametrize(
    ("extra", "mask"), [("float[N,1] n", "rest = Sub(n, places) mask = Clip(rest, zero, one)"), ("float[N,L] mask", "")]
)
def test_the_proof_makes_no_invalid_row_where_an_input_states_a_length_or_masks_the_start(extra, mask):
    body = f"""nothing = Mul(x, zero) ones = Add(nothing, one) places = CumSum<exclusive=1>(ones, second) {mask}
        off = Sub(mask, one) big = Constant<value=float {{1e9}}>() penalty = Mul(off, big) scores = Add(x, penalty)
        y = Softmax(scores)"""
    model, feeds = graph(body, f"(float[N,L] x, {extra}) => (float[N,L] y)"), random_rows([10, 14], mask=True)
    for feed in feeds:
        feed["mask"][0, :3] = 0
        if mask:
            feed["n"] = np.full((1, 1), feed.pop("mask").size, "f4")
    assert merges_rightly(local(model, pad={"x": 0} if mask else {"x": 0, "mask": 0}), plain(model), feeds)


def test_spot_checks_take_lengths_that_have_not_been_checked():
    session = local(graph("y = Neg(x)"), pad={"x": 0})
    feeds = random_rows([20, 36, 52, 68])
    run_batch(session, feeds)
    with mock.patch.object(session._engine, "run", wraps=session._engine.run) as run:
        for _ in range(100):
            run_batch(session, feeds)
    shapes = [call.args[1]["x"].shape for call in run.call_args_list]
    assert [length for rows, length in shapes if rows == 1] == [36, 52, 68]


def test_a_map_whose_padding_is_refuted_gets_plain_answers(caplog):
    model = graph("y = ReduceMin<keepdims=0>(x, along)", "(float[N,L] x) => (float[N] y)")
    with gpupool.Pool(1, devices="cpu") as pool:
        session, values = pool.session(model, batching=Batching(8, pad={"x": 0})), [0.5] * 50 + [1] * 50
        assert [y.item() for (y,) in session.map(rows_of(*values, lengths=range(2, 9)))] == values
        assert (session.why_unbatched(), pool.stats().batches.failed_checks) == (None, 0)
        wait_until(lambda: "will merge only with calls of equal length" in caplog.text)


# Any small graph

OWN_ROW = [
    "{y} = Neg({x})",
    "{y} = Tanh({x})",
    "{y} = Add({x}, x)",
    "{y} = Relu({x})",
    "{y}s = Shape({x}) {y}f = Reshape({x}, back) {y} = Reshape({y}f, {y}s)",  # which hides all later sizes
]
OWN_LENGTH = [
    "{y} = Softmax<axis=1>({x})",
    "{y} = CumSum({x}, second)",
    "{y} = Slice({x}, back, far, along, back)",
    "{y}m = ReduceMean({x}, along) {y} = Sub({x}, {y}m)",
    "{y}m = ReduceMax({x}, along) {y} = Add({x}, {y}m)",
]
OTHER_ROWS = [
    "{y} = Softmax<axis=0>({x})",
    "{y} = CumSum({x}, first)",
    "{y} = CumSum<reverse=1>({x}, first)",
    "{y} = Slice({x}, back, far, rows, back)",
    "{y}m = ReduceMean({x}, rows) {y} = Sub({x}, {y}m)",
    "{y}a = Abs({x}) {y}m = ReduceMax({y}a) {y}p = Max({y}m, one) {y} = Div({x}, {y}p)",
    "{y}f = Slice({x}, back, far, rows, back) {y}a = Abs({y}f) {y}p = Max({y}a, one) {y} = Div({x}, {y}p)",
    "{y}s = Shape({x}) {y}n = Gather({y}s, first) {y}c = Cast<to=1>({y}n) {y} = Mul({x}, {y}c)",
]
FLAGS = [
    ("bool[N,L]", "y = Greater({x}, high)"),
    ("bool[N]", "m = ReduceMax<keepdims=0>({x}, along) y = Greater(m, high)"),
]
POOLS = [
    "MaxPool<kernel_shape=[2], strides=[2]>(u)",
    "MaxPool<kernel_shape=[3], strides=[3], ceil_mode=1>(u)",
    "AveragePool<kernel_shape=[4], strides=[4]>(u)",
    "AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(u)",
    "Conv<strides=[2], pads=[1, 1]>(u, kernel)",
    'Conv<strides=[2], auto_pad="SAME_UPPER">(u, kernel)',
    "Conv<strides=[4], pads=[2, 2]>(u, kernel)",
]
SCORES = [f"score = {reduce}({{x}}, along)" for reduce in ("ReduceSum", "ReduceMax", "ReduceMean")]
SCORES += [
    f"u = Unsqueeze({{x}}, along) p = {pool} score = {reduce}<keepdims=0>(p, last)"
    for pool in POOLS
    for reduce in ("ReduceSum", "ReduceMax", "ReduceL2")
]
SCORED = [("float[N,1]", f"{score} y = Identity(score)") for score in SCORES]
SCORED += [("float[N,5]", f"{score} {BOXED.format(x='score')}") for score in SCORES]
ENDINGS = [
    ("float[N,L]", "y = Identity({x})"),
    ("float[?,?]", "y = Transpose({x})"),
    ("float[N]", "y = ReduceSum<keepdims=0>({x}, along)"),
    *FLAGS,
]


@examples(150)
# Here padding shows only in a row that is all negative, and not so loud that Tanh flattens it.
@example([OWN_LENGTH[4], OWN_ROW[1]], ENDINGS[0], True, 0)
# And here only in a row that has both signs.
@example([OWN_LENGTH[2], OWN_ROW[2], OWN_ROW[3]], ENDINGS[2], True, 1)
# Here only in a row so short that all its frames are negative.
@example([OWN_ROW[1]], SCORED[22], True, 33)
@given(
    steps=st.lists(st.one_of(*map(st.sampled_from, (OWN_ROW, OWN_LENGTH, OTHER_ROWS))), min_size=1, max_size=4),
    ending=st.sampled_from(ENDINGS) | st.sampled_from(SCORED),
    is_padded=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_small_graph_is_refused_or_gives_its_unbatched_answers(steps, ending, is_padded, seed):
    assume(ending not in FLAGS or set(steps).isdisjoint(OTHER_ROWS))  # those have the next test
    check_graph(steps, ending, is_padded, seed)


def test_a_flag_of_rows_that_meet_is_refused_or_right_in_a_fixed_sample_of_graphs():
    """The sample is fixed, as the proofs miss a graph if it hides how its rows meet and no trial moves the flag."""
    # In these two another row moves a value by 1 at most, so only a row at the edge between the flags can show it.
    damped = OTHER_ROWS[6].replace("{y}f = Slice({x}, back, far, rows, back)", FLIPPED_UNSEEN.replace("{y}", "{y}f"))
    check_graph([OWN_LENGTH[3], damped, OWN_LENGTH[2], OWN_ROW[2]], FLAGS[0], False, 43)
    check_graph([damped, OWN_ROW[0], OWN_LENGTH[0], OWN_ROW[4]], FLAGS[0], False, 56)
    draw = Random(0)
    for seed in range(50):
        steps = [draw.choice(OTHER_ROWS), *draw.choices(OWN_ROW + OWN_LENGTH + OTHER_ROWS, k=seed % 4)]
        draw.shuffle(steps)
        check_graph(steps, draw.choice(FLAGS), draw.random() < 0.5, seed)


def check_graph(steps, ending, is_padded, seed):
    names = ["x", *(f"t{place}" for place in range(len(steps)))]
    body = [step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:], strict=False)]
    model = graph(" ".join([*body, ending[1].format(x=names[-1])]), f"(float[N,L] x) => ({ending[0]} y)")
    session, reference = local(model, max_batch=8, pad={"x": 0} if is_padded else None), plain(model)
    random = np.random.default_rng(seed)

    def feeds(loudness, lengths):
        return [{"x": (random.uniform(-1, 1, (1, n)) * random.choice(loudness)).astype("f4")} for n in lengths]

    for loudness in ([0.01], [1, 5], [1, 5]):  # a quiet start shows the least
        merges = merges_rightly(session, reference, feeds(loudness, [4] * 5))
        assert merges or not set(steps) <= {*OWN_ROW, *OWN_LENGTH}
        merges_rightly(session, reference, feeds(loudness, [12, 24, 12]))  # which every stride divides
        merges_rightly(session, reference, feeds(loudness, random.integers(4, 30, 5)))
    oversized = {"x": np.concatenate([feed["x"] for feed in feeds([1, 5], [4] * 20)])}
    np.testing.assert_allclose(session.run(None, oversized)[0], reference.run(None, oversized)[0], atol=1e-3)


# Splitting, buckets and timeouts


def test_an_oversized_call_is_split_only_if_its_loud_rows_could_not_meet():
    x = np.array([0.1, 0.2, 0.3, 0.4] * 2 + [50], "f4")[:, None]
    session = local(graph(LOUD_ROWS_MEET), max_batch=4)
    np.testing.assert_array_equal(session.run(None, {"x": x}), plain(graph(LOUD_ROWS_MEET)).run(None, {"x": x}))


def shapes_run_for(session, feeds):
    """In the session's worker: the answers, and the shapes that the model saw."""
    with mock.patch.object(session._engine, "run", wraps=session._engine.run) as run:
        return [session.run(None, feed) for feed in feeds], [call.args[1]["x"].shape for call in run.call_args_list]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "last_shape"),
    [("y = Neg(x)", (4, 16)), ("y = Softmax<axis=1>(x)", (4, 5)), (LOUD_ROWS_MEET, (3, 5))],
    ids=["rows and length", "rows", "neither"],
)
def test_a_lone_call_on_a_device_is_rounded_up_only_as_far_as_is_proved(pool, body, last_shape):
    session = pool.session(graph(body), batching=Batching(8, pad={"x": 0}))
    feeds = [{"x": np.array([[n] * 5 for n in rows], "f4")} for rows in ((0.1, 0.2, 0.3), (-9, -1, -2), (-9, -1, -3))]
    answers, shapes = pool.apply(shapes_run_for, (session, feeds))
    np.testing.assert_allclose(answers, [plain(graph(body)).run(None, feed) for feed in feeds], atol=1e-5)
    assert shapes[-1] == last_shape
    assert set(shapes) <= {(2, 16), (4, 16), (3, 5), (4, 5), *[(1, length) for length in range(1, 17)]}


@pytest.mark.gpu
@needs_cuda_graphs
def test_the_shapes_of_a_proof_are_not_captured_as_graphs(pool):
    batching = Batching(8, pad={"x": 0})
    session = pool.session(graph("y = Neg(x)"), batching=batching, graphs=True)

    def shapes_offered_for_capture():
        graphs = session._engine._graphs
        with mock.patch.object(graphs, "run", wraps=graphs.run) as run:
            session.run(None, {"x": np.full((3, 5), 2, "f4")})
        return [call.args[1]["x"].shape for call in run.call_args_list]

    assert pool.apply(shapes_offered_for_capture) == [(4, 16)]  # its bucket


def test_each_run_of_a_proof_has_its_own_timeout():
    def slow_down(session):
        run = session._engine.run
        session._engine.run = lambda *args, **kwargs: time.sleep(0.2) or run(*args, **kwargs)

    with gpupool.Pool(1, devices="cpu", timeout=3) as pool:
        session = pool.session(graph("y = Neg(x)"), batching=Batching(4))
        pool.apply(slow_down, (session,))
        started = time.monotonic()
        assert [y[0, 0] for (y,) in session.map(rows_of(1, 2, 3, 4))] == [-1, -2, -3, -4]
        assert time.monotonic() - started > 3  # so one timeout for all the runs would have ended the worker
        assert (pool.stats().restarts, pool.stats().batches.sizes) == (0, {4: 1})


# Spot checks


def test_a_spot_check_that_fails_is_counted_and_stops_every_worker_from_merging():
    with gpupool.Pool(2, devices="cpu") as pool:
        refuted = pool.session(graph(LOUD_ROWS_MEET), batching=Batching(2))
        list(refuted.map(rows_of(*[0.5] * 8)))
        assert refuted.why_unbatched() and pool.stats().batches.failed_checks == 0  # it never gave a merged answer

        session = pool.session(graph(SEVENS_MEET), batching=Batching(2))
        # A call that is split makes both workers do their proofs now. One that first saw a seven would refute it.
        gpupool.broadcast(session.run, None, {"x": np.ones((4, 3), "f4")})
        assert (session.why_unbatched(), pool.stats().batches.failed_checks) == (None, 0)
        list(session.map(rows_of(*[7, 1, 1, 7] * 100)))
        assert pool.stats().batches.failed_checks == 1

        for worker in pool.stats().workers:
            os.kill(worker.pid, 9)
        wait_until(lambda: pool.stats().restarts == 2)
        assert "a merged batch did not match" in session.why_unbatched()
