"""Reads from a model's graph what could make a batch's answers differ from those of its rows run alone.

Shapes are inferred twice, for few rows and for many, which shows the axes that grow with the rows. A *fact* arises at
a node, and then holds for all that is computed from that node. `Shape` and `Size` pass few facts on, as they read no
values. A size that stays unknown shows nothing, so a clean graph is only half a proof: the worker makes the other half
by running the model.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

Shape = Sequence[int | str | None]


class Fact(Enum):
    """Something that holds for a tensor."""

    VALUES = auto()  # it depends on the values in the rows
    MIXED = auto()  # one row's part of it depends on the other rows, or on how many there are
    CROSSED = auto()  # an operator has worked along an axis that may be the rows, so it may be MIXED
    RANDOM = auto()  # it comes from a random operator
    RAGGED = auto()  # its shape depends on the values in the rows
    OPAQUE = auto()  # it has passed through an operator that this file knows nothing of
    COMBINED = auto()  # each of its values may come from several of an input's, as a mask's values do not
    STEPPED = auto()  # combined floats have been turned into labels or flags, which hide small changes
    UNSHOWN = auto()  # the graph does not show that each of its rows comes from one row of the inputs
    PADDED = auto()  # it depends on an input that may be padded
    STRETCHED = auto()  # its values depend on the length that its row was padded to
    STRIDED = auto()  # a window has moved in steps along an axis that may be padded
    ROW_COUNT = auto()  # it is a number that is computed from the number of rows
    LENGTH = auto()  # it is a number that is computed from a padded length


Facts = dict[Fact, str]  # each with the node where it arose

_FEW, _MANY = 3, 1021  # rows; primes, so that no size is proportional to both by chance
_MOST_KEPT = 64  # elements of a constant; larger ones are weights, which no shape depends on

RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_SCALED_BY_THE_BATCH = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
# These mix along an axis and keep their input's shape. Each has its default axis.
_ALONG_AN_AXIS = dict.fromkeys(
    ["Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LayerNormalization", "RMSNormalization", "TopK"], -1
)
RAGGED = {"NonZero", "Unique", "Compress", "NonMaxSuppression", "StringSplit", "StringNormalizer", "ImageDecoder"}
# By operator, the first of the inputs whose values decide its output's shape.
_SHAPED_BY = dict.fromkeys(["Reshape", "Expand", "Tile", "Slice", "Pad", "Resize", "Split", "TopK", "OneHot"], 1)
_SHAPED_BY |= dict.fromkeys(["ConstantOfShape", "Range", "Loop"], 0)
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
_STEPS = {"ArgMax", "ArgMin", "Hardmax", "TopK", "Round", "Floor", "Ceil", "Sign", *_COMPARISONS}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sqrt", "Reciprocal", "Neg", "Log"}
_KEEP_NUMBERS = {"Cast", "CastLike", "Identity", "Squeeze", "Unsqueeze", *_ARITHMETIC, *_COMPARISONS}
_ELEMENTWISE = {"Cast", "CastLike", "Identity", "Where", "Not", "And", "Or", "Xor", *_ARITHMETIC, *_COMPARISONS}
_ELEMENTWISE |= {"Abs", "Exp", "Erf", "Clip", "Round", "Floor", "Ceil", "Sign", "Sum", "IsNaN", "IsInf", "Dropout"}
_ELEMENTWISE |= {"Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus"}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"}
# Given one tensor with its rows first, these keep the rows apart, or else leave no axis of rows, which a run shows.
_ROW_BY_ROW = {"ArgMax", "ArgMin", "Gather", "Squeeze", "Unsqueeze", "ReduceMax", "ReduceMin", *_ELEMENTWISE}
# These keep the rows apart if their inputs and outputs all have the rows first, unless they are found to be MIXED.
_ROW_BY_ROW_IF_FIRST = {"MatMul", "Gemm", "Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_ROW_BY_ROW_IF_FIRST |= {"BatchNormalization", "Concat", "Transpose", "ReduceSum", "ReduceMean", "ReduceL2"}
_ROW_BY_ROW_IF_FIRST |= {*_ROW_BY_ROW, *_RESHAPES, *_ALONG_AN_AXIS}
STANDARD_DOMAINS = "", "ai.onnx"
_CLASSIC_MODELS = "ai.onnx.ml"  # the domain of tree ensembles and the like, which all work row by row
_AVERAGES = {"ReduceMean", "GlobalAveragePool"}
_NUMBERS = Fact.ROW_COUNT, Fact.LENGTH
_OF_SHAPES = Fact.RAGGED, Fact.OPAQUE  # all that a tensor's shape passes on
_FLOATS = {1, 10, 11, 16}  # ONNX's codes for float, float16, double and bfloat16


def read_structure(
    model: str | bytes,
    shapes: Mapping[str, Shape],
    with_rows: Collection[str],
    padded: Collection[str],
    asked: Collection[str],
) -> dict[str, Facts]:
    """The facts for each output, or none at all for a model in another format than ONNX.

    `shapes` has the shape of each input, with a name for every size that may vary. The inputs `with_rows` have
    rows along their first axis, and `padded` names the sizes that padding may enlarge. The outputs that are `asked` for
    will be proved by runs, unless they are labels. So they pass on neither UNSHOWN nor CROSSED.
    """
    from google.protobuf.message import DecodeError
    from onnx import inliner, load_model_from_string, shape_inference

    try:
        parsed = load_model_from_string(model if isinstance(model, bytes) else Path(model).read_bytes())
    except DecodeError:
        return {}
    _strip(parsed.graph, parsed.graph)
    if parsed.functions:
        parsed = inliner.inline_local_functions(parsed)
    graphs = []
    for rows in (_FEW, _MANY):
        for value in parsed.graph.input:
            dims = value.type.tensor_type.shape.dim  # an optional input has none
            for axis, (dim, size) in enumerate(zip(dims, shapes.get(value.name, ()), strict=False)):
                if axis == 0 and value.name in with_rows:
                    dim.dim_value = rows
                elif isinstance(size, str):
                    dim.dim_param = size
        try:
            graphs.append(shape_inference.infer_shapes(parsed, data_prop=True).graph)
        except shape_inference.InferenceError:  # ONNX Runtime takes some graphs that the onnx package does not
            graphs.append(parsed.graph)
    symbols = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    walk = _Walk(symbols, padded)
    float_outputs = {each.name for each in parsed.graph.output if each.type.tensor_type.elem_type in _FLOATS}
    walk.proved = float_outputs.intersection(asked)
    for name in with_rows:
        walk.found[name] = {Fact.VALUES: name}
        if any(size in padded for size in shapes[name]):
            walk.found[name][Fact.PADDED] = name
    return dict(zip([output.name for output in parsed.graph.output], walk.through(*graphs), strict=True))


def _strip(graph: Any, top: Any) -> None:
    """Turns weights into inputs, so that inference copies little, and forgets the shapes that the exporter noted."""
    from onnx import helper

    def is_weight(tensor: Any) -> bool:
        return math.prod(tensor.dims) > _MOST_KEPT or bool(tensor.external_data)

    weights = {tensor.name: tensor for tensor in graph.initializer if is_weight(tensor)}
    for node in graph.node:
        if node.op_type == "Constant" and is_weight(node.attribute[0].t):
            weights[node.output[0]] = node.attribute[0].t
        for body in _bodies(node):
            _strip(body, top)
    declared = {value.name for value in top.input}
    for name, tensor in weights.items():
        if name not in declared:
            top.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name in weights:
            del graph.initializer[place]
    for place in reversed(range(len(graph.node))):
        if graph.node[place].op_type == "Constant" and graph.node[place].output[0] in weights:
            del graph.node[place]
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")


def _bodies(node: Any) -> Iterator[Any]:
    """The graphs inside a node, such as a loop's body."""
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _attribute(node: Any, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _list_attribute(node: Any, name: str) -> list[int]:
    return next((list(attribute.ints) for attribute in node.attribute if attribute.name == name), [])


class _Walk:
    """Visits one graph's nodes in order, and finds each tensor's facts. A loop's body has a walk of its own."""

    def __init__(self, symbols: Collection[str], padded: Collection[str], outer: "_Walk | None" = None) -> None:
        def scope(name: str) -> MutableMapping[str, Any]:
            return {} if outer is None else ChainMap({}, getattr(outer, name))

        self._symbols, self._padded = symbols, padded
        self.proved: Collection[str] = ()  # the outputs of floats whose rows a run will prove, unless they are stepped
        self.found: MutableMapping[str, Facts] = scope("found")  # by the tensor's name, as are the mappings below
        self._few: MutableMapping[str, Shape] = scope("_few")  # its shape for few rows
        self._many: MutableMapping[str, Shape] = scope("_many")
        self._types: MutableMapping[str, int] = scope("_types")
        self._constants: MutableMapping[str, Any] = scope("_constants")
        # For a tensor that holds a shape, the kind of each size in it.
        self._sizes: MutableMapping[str, list[Fact | None]] = scope("_sizes")
        self._is_in_loop: bool = outer is not None and outer._is_in_loop

    def through(self, few: Any, many: Any) -> list[Facts]:
        """The facts for each of the graph's outputs."""
        from onnx import helper, numpy_helper

        for graph, shapes in ((few, self._few), (many, self._many)):
            for value in (*graph.input, *graph.value_info, *graph.output):
                tensor = value.type.tensor_type
                self._types[value.name] = tensor.elem_type
                if tensor.HasField("shape"):
                    shapes[value.name] = list(map(self._size_of, tensor.shape.dim))
        self._constants.update({tensor.name: numpy_helper.to_array(tensor) for tensor in few.initializer})
        for node, twin in zip(few.node, many.node, strict=True):
            if node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                self._constants[node.output[0]] = numpy_helper.to_array(value) if hasattr(value, "raw_data") else value
            elif not self._reads_sizes(node):
                self._visit(node, twin)
        return [self.found.get(output.name, {}) for output in few.output]

    def _size_of(self, dim: Any) -> int | str | None:
        """A dimension's size or the name of an input's dimension, or else None."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return dim.dim_param if dim.dim_param in self._symbols else None

    def _reads_sizes(self, node: Any) -> bool:
        """If a node reads a shape or picks sizes from one, notes which kinds of size it gives, and returns True."""
        operator, source = node.op_type, node.input[0] if node.input else ""
        if operator not in ("Shape", "Size") and source not in self._sizes:
            return False
        picks = [self._numbers_in(node, place) for place in range(1, len(node.input))]
        if operator in ("Shape", "Size"):
            sizes = self._kinds_of_size(source)[_attribute(node, "start", 0) : _attribute(node, "end", 99)]
        elif operator in ("Gather", "Slice") and not all(picks):
            return False
        elif operator == "Gather":
            sizes = [size for pick in picks[0] for size in self._sizes[source][pick:][:1]]
        elif operator == "Slice" and len(picks) in (2, 3):
            sizes = self._sizes[source][picks[0][0] : picks[1][0]]
        elif operator in ("Cast", "ReduceProd"):
            sizes = self._sizes[source]
        else:
            return False
        found = {kind: where for kind, where in self.found.get(source, {}).items() if kind in _OF_SHAPES}
        found[Fact.UNSHOWN] = f"{operator} node {node.name or node.output[0]!r}"  # it may hold the number of rows
        if operator in ("Size", "ReduceProd") or len(sizes) == 1:
            found |= {size: operator for size in sizes if size is not None}
        else:
            self._sizes[node.output[0]] = sizes
        self.found[node.output[0]] = found
        return True

    def _kinds_of_size(self, name: str) -> list[Fact | None]:
        """For each axis of a tensor: LENGTH if it is padded, ROW_COUNT if it grows with the rows, or else None."""
        return list(map(self._kind_of_size, self._few.get(name, ()), self._many.get(name, ())))

    def _kind_of_size(self, few: int | str | None, many: int | str | None) -> Fact | None:
        if few in self._padded:
            return Fact.LENGTH
        return Fact.ROW_COUNT if few and many and few != many else None

    def _visit(self, node: Any, twin: Any) -> None:
        """Works out the facts of a node's outputs. `twin` is the same node in the graph for many rows."""
        operator, found = node.op_type, Facts()
        sources = node.input[:1] if operator == "CastLike" else node.input  # CastLike reads only its second's type
        inputs = [self.found.get(name, {}) for name in sources]
        for each in inputs:
            found = each | found
        if operator == "Reshape" and Fact.UNSHOWN not in inputs[0] and self._has_rows_first(node.output[0]):
            found.pop(Fact.UNSHOWN, None)  # the shape that it is given moves no value to another row
        for body, its_twin in zip(_bodies(node), _bodies(twin), strict=True):
            inner = _Walk(self._symbols, self._padded, self)
            inner._is_in_loop |= operator != "If"
            inner.found.update(dict.fromkeys([value.name for value in body.input], found))
            for each in inner.through(body, its_twin):
                found = each | found
        new_facts = list(self._new_facts(node, found, inputs))
        if Fact.VALUES in found or operator not in _KEEP_NUMBERS:
            found = {kind: where for kind, where in found.items() if kind not in _NUMBERS}
        where = f"{operator} node {node.name or node.output[0]!r}"
        for name in filter(None, node.output):
            is_mixed = Fact.VALUES in found and not self._is_in_loop and self._is_out_of_proportion(name)
            self.found[name] = dict.fromkeys(new_facts, where) | found
            if is_mixed:
                self.found[name].setdefault(Fact.MIXED, where)
            if name in self.proved and Fact.STEPPED not in self.found[name]:
                self.found[name].pop(Fact.UNSHOWN, None)
                self.found[name].pop(Fact.CROSSED, None)

    def _new_facts(self, node: Any, found: Facts, inputs: list[Facts]) -> Iterator[Fact]:
        """The facts that start at this node, given those of its inputs."""
        operator = node.op_type
        if operator in RANDOM:
            yield Fact.RANDOM
        if Fact.VALUES not in found:
            return
        source = node.input[0] if node.input else ""
        sizes = self._kinds_of_size(source)
        axes = self._axes_worked_along(node)
        is_along_rows = any(sizes[axis:][:1] == [Fact.ROW_COUNT] for axis in axes)
        if operator in _SCALED_BY_THE_BATCH or (is_along_rows and operator in (*_ALONG_AN_AXIS, "CumSum")):
            yield Fact.MIXED
        if is_along_rows or (0 in axes and self._size_at(source, 0) is None):
            yield Fact.CROSSED
        if Fact.PADDED in found and self._may_stride_over_padding(node):
            yield Fact.STRIDED
        if operator in _ARITHMETIC or operator in _COMPARISONS:
            if Fact.ROW_COUNT in found:
                yield Fact.MIXED
            if Fact.LENGTH in found:
                yield Fact.STRETCHED
        padded_axes_left = self._kinds_of_size(node.output[0]).count(Fact.LENGTH)
        if operator in _AVERAGES and sizes.count(Fact.LENGTH) > padded_axes_left:
            yield Fact.STRETCHED
        shaping_inputs = inputs[_SHAPED_BY[operator] :] if operator in _SHAPED_BY else []
        if operator in RAGGED or any(Fact.VALUES in each for each in shaping_inputs):
            yield Fact.RAGGED
        if node.domain not in STANDARD_DOMAINS or operator == "Loop":
            yield Fact.OPAQUE
        is_step = operator in _STEPS or (operator == "Cast" and _attribute(node, "to", 0) not in _FLOATS)
        # After an operator that onnx does not know, types are unknown. A cast there may only widen a mask's integers.
        may_be_float = self._types.get(source) in _FLOATS or (operator in _STEPS and not self._types.get(source))
        if is_step and may_be_float and (Fact.COMBINED in found or operator not in _ELEMENTWISE):
            yield Fact.STEPPED
        if operator not in _ELEMENTWISE and operator not in _RESHAPES:
            yield Fact.COMBINED
        if not self._is_row_by_row(node):
            yield Fact.UNSHOWN

    def _is_row_by_row(self, node: Any) -> bool:
        """Whether each row of the node's outputs surely comes from the same row of its inputs."""
        with_rows = [name for name in node.input if Fact.VALUES in self.found.get(name, {})]
        if node.domain not in STANDARD_DOMAINS:
            return node.domain == _CLASSIC_MODELS and len(with_rows) == 1
        flattens = node.op_type == "Reshape" and self._numbers_in(node, 1) == [-1]
        if len(with_rows) == 1 and (node.op_type in _ROW_BY_ROW or flattens):
            return True
        if node.op_type not in _ROW_BY_ROW_IF_FIRST or (node.op_type == "Gather" and len(with_rows) > 1):
            return False
        return all(map(self._has_rows_first, [*with_rows, *filter(None, node.output)]))

    def _has_rows_first(self, name: str) -> bool:
        return [*self._few.get(name, ())[:1], *self._many.get(name, ())[:1]] == [_FEW, _MANY]

    def _size_at(self, name: str, axis: int) -> int | str | None:
        shape = self._few.get(name, ())
        return shape[axis] if axis < len(shape) else None

    def _numbers_in(self, node: Any, place: int) -> list[int]:
        """The numbers in one of a node's inputs. The list is empty if that input is absent or is no constant."""
        name = node.input[place] if place < len(node.input) else ""
        return list(np.ravel(self._constants.get(name, [])).tolist())

    def _axes_worked_along(self, node: Any) -> list[int]:
        """The axes along which a node combines or moves values. A slice or a reduction that names none has axis 0."""
        if node.op_type in _ALONG_AN_AXIS:
            return [_attribute(node, "axis", _ALONG_AN_AXIS[node.op_type])]
        if node.op_type == "CumSum":
            return self._numbers_in(node, 1)
        if node.op_type == "Slice" or node.op_type.startswith("Reduce"):
            place = 3 if node.op_type == "Slice" else 1
            if any(node.input[place : place + 1]):
                return self._numbers_in(node, place)
            return _list_attribute(node, "axes") or [0]  # older operator sets have the axes as an attribute
        return []

    def _may_stride_over_padding(self, node: Any) -> bool:
        """Whether a convolution, a pooling or an STFT moves its window in steps along an axis of varying size."""
        # The strides are for the axes after the rows and the channels. Other domains may put the channels last.
        return node.op_type == "STFT" or any(
            node.domain not in STANDARD_DOMAINS or not isinstance(self._size_at(node.input[0], axis), int)
            for axis, stride in enumerate(_list_attribute(node, "strides"), 2)
            if stride > 1
        )

    def _is_out_of_proportion(self, name: str) -> bool:
        """Whether the tensor's size is known, and does not grow in step with the number of rows."""
        few, many = self._few.get(name, [None]), self._many.get(name, [None])
        if None in few or None in many or _symbols(few) != _symbols(many):
            return False
        return _known_size(few) * _MANY != _known_size(many) * _FEW


def _symbols(shape: Shape) -> list[str]:
    return [size for size in shape if isinstance(size, str)]


def _known_size(shape: Shape) -> int:
    return math.prod(size for size in shape if isinstance(size, int))
