"""Write planned operations in the forms that tflite-runtime 2.14 and LiteRT both get right."""

import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.stand_ins import StandInDialect
from attn_export.formats.tflite.graph import Graph
from attn_export.model.original import Tensor
from attn_export.model.scores import reshaped
from attn_export.quantize.plan import Projection, Stored, Window
from attn_export.sites.dialect import windows_of
from attn_runtime.arrays import Array


class TFLiteDialect(StandInDialect):
    def multiply(self, x: Tensor, projection: Projection) -> Tensor:
        weights = projection.weights
        inputs, outputs = weights.values.shape
        # Per-channel int8 FULLY_CONNECTED is refused or wrong on 2.14; a 1x1 convolution is right and
        # as fast. It scales each batch entry separately, so every token becomes one.
        as_convolution = weights.scales is not None and weights.bits == 8
        flat = tf.reshape(x, [-1, 1, 1, inputs] if as_convolution else [-1, inputs])
        shape = [*flat.shape[:-1], outputs]

        def emit(graph: Graph, source: int) -> int:
            bias = graph.constant(projection.bias)
            if as_convolution:
                kernel = graph.constant(weights.values.T[:, None, None], weights.site, weights.scales)
                return _convolution(graph, 5, [source, kernel, bias], graph.tensor(shape), Window())
            if weights.scales is None:
                version, kernel = 1, _as_floats(graph, weights, weights.values.T)
            elif weights.group:
                version, kernel = 12, graph.grouped(weights)
            else:
                version, kernel = 12, graph.constant(weights.values.T, weights.site, weights.scales, bits=4)
            return graph.operator(
                "FULLY_CONNECTED",
                version,
                [source, kernel, bias],
                graph.tensor(shape),
                "FullyConnectedOptions",
            )

        return reshaped(self.stand_in(emit, [flat], shape), [*x.shape[:-1], outputs])

    def convolve(self, x: Tensor, projection: Projection, window: Window) -> Tensor:
        stored = projection.weights
        if stored.scales is not None and not projection.one_scale:
            return super().convolve(x, projection, window)
        shape = [
            *windows_of(x, window).shape[:3],
            stored.values.shape[1],
        ]  # traced for its shape, then unused

        def emit(graph: Graph, source: int) -> int:
            kernel, is_float = stored.values.T.reshape(shape[-1], *window.size, -1), stored.scales is None
            weights = (
                _as_floats(graph, stored, kernel)
                if is_float
                else graph.constant(kernel, stored.site, stored.scales)
            )
            return _convolution(
                graph,
                1 if is_float else 5,
                [source, weights, graph.constant(projection.bias)],
                graph.tensor(shape),
                window,
            )

        return self.stand_in(emit, [x], shape)


class HalfDialect(TFLiteDialect):
    """For files that XNNPACK may compute in fp16, where a larger penalty would be infinite."""

    padding_score, future_score = -20_000.0, -40_000.0


def _as_floats(graph: Graph, stored: Stored, outputs_first: Array) -> int:
    """A float32 tensor of the weights. XNNPACK expands narrower ones once, when the model loads."""
    tensor = graph.constant(outputs_first, stored.site, stored.scales)
    if outputs_first.dtype == "float32":
        return tensor
    return graph.operator("DEQUANTIZE", 3, [tensor], graph.tensor(outputs_first.shape))


def _convolution(graph: Graph, version: int, inputs: list[int], output: int, window: Window) -> int:
    return graph.operator(
        "CONV_2D",
        version,
        inputs,
        output,
        "Conv2DOptions",
        padding=getattr(schema.Padding, window.padding),
        strideH=window.strides[0],
        strideW=window.strides[1],
        dilationHFactor=window.dilation[0],
        dilationWFactor=window.dilation[1],
    )
