"""Rewriting a float32 LiteRT model in int8.

The image's convolutions, and the ops that pass their maps on, work on int8 with calibrated ranges.
Other wide layers get int8 weights, and LiteRT finds the range of their inputs as it runs, since no
fixed range suits a transformer. The rest stays float32: the narrow layers that give scores and
boxes, the small ones just before them, and NMS.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

Op, Type = schema.BuiltinOperator, schema.TensorType
Ranges = dict[int, NDArray[np.float32]]
"""Each map's least and greatest value."""

_KEEPS_RANGE = {Op.PAD, Op.MAX_POOL_2D, Op.RESHAPE, Op.CONCATENATION, Op.STRIDED_SLICE, Op.GATHER}
_NARROWEST = 128
"""The fewest inputs and outputs of a wide layer."""
_SMALL = 256 * 256
"""The most weights of a small layer."""
_WIDEST_STRIDE = 4
"""A convolution with a wider one cuts a transformer's patches."""
_FAINTEST = 1e-3
"""Keeps the scales of dead channels and maps large enough for their biases to fit in int32."""
_DEPTHS, _HEADROOMS = (10, 35), (1.0, 1.4)
"""The factor on a range grows with the convolutions behind it. The first ones answer to edges and
colours, which generated images have, and the later ones to objects, which they lack."""


def quantize(content: bytes, input_name: str, images: Iterable[NDArray[Any]]) -> bytes:
    """The model in int8, calibrated on values of one of its inputs."""
    model = flatbuffer_utils.read_model_from_bytearray(content)
    graphs = [_Graph(model, subgraph) for subgraph in model.subgraphs]
    for graph in graphs:
        exact = graph.output_layers()
        for op in graph.ops:
            if graph.is_wide_layer(op) and op not in exact:
                graph.quantize_weights(op.inputs[1])
    [image] = (
        i.tensorIndex for i in model.signatureDefs[0].inputs if i.name == input_name.encode()
    )
    main = graphs[0]
    from_image = main.ops_that_need_only(image)
    if ops := main.ops_on_maps(from_image):
        maps = {i for op in ops if op in from_image for i in (*main.maps_into(op), *op.outputs)}
        main.use_int8(ops, main.completed(ops, main.measure(from_image, image, maps, images)))
    return _packed(model)


class _Graph:
    """One subgraph of a model. Tensors go by their indices."""

    def __init__(self, model: schema.ModelT, subgraph: schema.SubGraphT) -> None:
        self.model, self.subgraph = model, subgraph
        self.ops, self.tensors = subgraph.operators, subgraph.tensors

    def code(self, op: schema.OperatorT) -> int:
        return self.model.operatorCodes[op.opcodeIndex].builtinCode

    def is_constant(self, index: int) -> bool:
        return index < 0 or self.model.buffers[self.tensors[index].buffer].data is not None

    def is_wide_layer(self, op: schema.OperatorT) -> bool:
        if self.code(op) not in (Op.FULLY_CONNECTED, Op.CONV_2D):
            return False
        outputs, *inputs = self.tensors[op.inputs[1]].shape
        return self.is_constant(op.inputs[1]) and min(outputs, math.prod(inputs)) >= _NARROWEST

    def output_layers(self) -> set[schema.OperatorT]:
        """The narrow dense layers, and the small ones that lead straight to them.

        Nothing averages out their rounding. DETR's give a box as a share of the image, so in int8
        they would move a small one by much of its size.
        """
        layers, inputs = set[schema.OperatorT](), set[int]()
        for op in reversed(self.ops):
            leads_on = not inputs.isdisjoint(op.outputs)
            if self.code(op) == Op.FULLY_CONNECTED:
                is_small = math.prod(self.tensors[op.inputs[1]].shape) <= _SMALL
                if not self.is_wide_layer(op) or (leads_on and is_small):
                    layers.add(op)
                    inputs.add(op.inputs[0])
            elif leads_on and self.code(op) in (Op.RESHAPE, Op.ADD, Op.RELU):
                inputs.add(op.inputs[0])
        return layers

    def maps_into(self, op: schema.OperatorT) -> list[int]:
        """Its inputs, less weights, shapes and indices."""
        return op.inputs if self.code(op) in (Op.ADD, Op.CONCATENATION) else op.inputs[:1]

    def ops_that_need_only(self, source: int) -> list[schema.OperatorT]:
        ops, known = [], {source}
        for op in self.ops:
            if self.code(op) != Op.WHILE and all(
                i in known or self.is_constant(i) for i in op.inputs
            ):
                ops.append(op)
                known.update(op.outputs)
        return ops

    def ops_on_maps(self, candidates: list[schema.OperatorT]) -> list[schema.OperatorT]:
        """The convolutions among the candidates, and all ops that move or add their maps."""
        ops, maps = [], set[int]()
        for op in self.ops:
            if self.code(op) == Op.CONV_2D:
                joins = op in candidates and op.builtinOptions.strideW <= _WIDEST_STRIDE
                joins &= all(map(self.is_constant, op.inputs[1:]))
            else:
                joins = self.code(op) in {Op.ADD, *_KEEPS_RANGE}
                joins &= maps.issuperset(self.maps_into(op))
            if joins:
                ops.append(op)
                maps.update(op.outputs)
        return ops

    def measure(
        self, ops: list[schema.OperatorT], source: int, maps: set[int], samples: Iterable[Any]
    ) -> Ranges:
        """Runs these ops alone on each sample."""
        part = schema.SubGraphT(self.tensors, [source], sorted(maps), ops)
        model = copy.copy(self.model)
        model.subgraphs, model.signatureDefs = [part], []
        interpreter, extremes = Interpreter(model_content=_packed(model)), []
        for sample in samples:
            interpreter.resize_tensor_input(source, sample.shape)
            interpreter.allocate_tensors()
            interpreter.set_tensor(source, sample)
            interpreter.invoke()
            values = map(interpreter.get_tensor, part.outputs)
            extremes.append([(x.min(initial=0), x.max(initial=0)) for x in values])
        depths = {source: 0}
        for op in ops:
            depth = max(depths.get(i, 0) for i in op.inputs) + (self.code(op) == Op.CONV_2D)
            depths |= dict.fromkeys(op.outputs, depth)
        return {
            index: usual * np.interp(depths[index], _DEPTHS, _HEADROOMS)
            for index, usual in zip(part.outputs, np.mean(extremes, axis=0), strict=True)
        }

    def completed(self, ops: list[schema.OperatorT], measured: Ranges) -> Ranges:
        """A range for every map. Maps that an op only moves share one, and a sum adds two up."""
        groups = {i: {i} for op in ops for i in (*self.maps_into(op), *op.outputs)}
        for op in ops:
            if self.code(op) in _KEEPS_RANGE:
                joined = set().union(*(groups[i] for i in (*self.maps_into(op), *op.outputs)))
                groups |= dict.fromkeys(joined, joined)
        known = dict(measured)

        def widest(index: int) -> NDArray[np.float32]:
            lows, highs = zip(*(known[i] for i in groups[index] & known.keys()), strict=True)
            return np.array([min(lows), max(highs)])

        for op in ops:
            if self.code(op) == Op.ADD and op.outputs[0] not in known:
                known[op.outputs[0]] = widest(op.inputs[0]) + widest(op.inputs[1])
        return {index: widest(index) for index in groups}

    def use_int8(self, ops: list[schema.OperatorT], ranges: Ranges) -> None:
        """Has the ops work on an int8 twin of each map, and converts where others meet them."""
        twins = {i: self._add_twin(i, *extremes) for i, extremes in ranges.items()}
        chosen, quantized, order = set(ops), set[int](), []
        in_float = {i for op in self.ops if op not in chosen for i in op.inputs}
        in_float.update(self.subgraph.outputs)
        for op in self.ops:
            if op not in chosen:
                order.append(op)
                continue
            maps, [output] = self.maps_into(op), op.outputs
            order += [self._op(Op.QUANTIZE, i, twins[i]) for i in maps if i not in quantized]
            quantized.update(maps, [output])
            op.inputs[: len(maps)], op.outputs = [twins[i] for i in maps], [twins[output]]
            if self.code(op) == Op.CONV_2D:
                self._quantize_convolution(op)
            order.append(op)
            if output in in_float:
                order.append(self._op(Op.DEQUANTIZE, twins[output], output))
        self.ops[:] = order

    def quantize_weights(self, index: int) -> NDArray[np.float32]:
        """Gives each output channel its own scale, and returns those."""
        tensor = self.tensors[index]
        if tensor.type == Type.FLOAT32:
            weights = self._values(index).reshape(tensor.shape[0], -1, tensor.shape[-1])
            peaks = np.abs(weights).max(axis=(1, 2))
            scales = np.maximum(peaks, _FAINTEST * max(peaks.max(), _FAINTEST)) / 127
            # Each tap of a kernel makes up for the rounding of the last, since both see much alike.
            sums = np.rint(np.cumsum(weights / scales[:, None, None], axis=1))
            self._store(tensor, np.diff(sums, axis=1, prepend=0).clip(-127, 127).astype(np.int8))
            _set_scales(tensor, Type.INT8, scales)
        return tensor.quantization.scale

    def _quantize_convolution(self, op: schema.OperatorT) -> None:
        maps, weights, bias = op.inputs
        scales = self.quantize_weights(weights) * self.tensors[maps].quantization.scale
        op.inputs[2] = self._add_copy(bias)  # Levels share a bias, and not their scales.
        steps = np.rint(self._values(bias) / scales).clip(-(2**30), 2**30)
        self._store(self.tensors[-1], steps.astype(np.int32))
        _set_scales(self.tensors[-1], Type.INT32, scales)

    def _add_twin(self, index: int, low: float, high: float) -> int:
        twin, scale = self._add_copy(index), max(high - low, _FAINTEST) / 255
        _set_scales(self.tensors[twin], Type.INT8, [scale], round(-128 - low / scale))
        return twin

    def _add_copy(self, index: int) -> int:
        self.tensors.append(copy.copy(self.tensors[index]))
        return len(self.tensors) - 1

    def _values(self, index: int) -> NDArray[np.float32]:
        return np.frombuffer(self.model.buffers[self.tensors[index].buffer].data, np.float32)

    def _store(self, tensor: schema.TensorT, values: NDArray[Any]) -> None:
        """In a buffer of its own, since equal constants share one."""
        tensor.buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=values.ravel().view(np.uint8)))

    def _op(self, code: int, source: int, target: int) -> schema.OperatorT:
        codes = self.model.operatorCodes
        if code not in (known.builtinCode for known in codes):
            codes.append(schema.OperatorCodeT(code, version=2, builtinCode=code))
        index = [known.builtinCode for known in codes].index(code)
        return schema.OperatorT(index, [source], [target])


class _AlignedBuffer(schema.BufferT):
    """The schema asks for this alignment, and its Python writer ignores that."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return int(super().Pack(builder))


def _packed(model: schema.ModelT) -> bytes:
    """The file, less the buffers that no op reads and the tensors' long names."""
    used = {entry.buffer for entry in model.metadata}
    for graph in model.subgraphs:
        read = {i for op in graph.operators for i in op.inputs}.union(graph.outputs)
        used.update(graph.tensors[i].buffer for i in read if i >= 0)
        for index, tensor in enumerate(graph.tensors):
            tensor.name = str(index)
    model = copy.copy(model)
    model.buffers = [
        _AlignedBuffer(data=b.data if i in used else None) for i, b in enumerate(model.buffers)
    ]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _set_scales(tensor: schema.TensorT, kind: int, scales: Any, zero: int = 0) -> None:
    tensor.type = kind
    tensor.quantization = schema.QuantizationParametersT(
        scale=np.asarray(scales, np.float32), zeroPoint=np.full(len(scales), zero, np.int64)
    )
