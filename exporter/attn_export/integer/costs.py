"""Estimates of a graph's time and memory on a microcontroller, good enough to choose between forms."""

from collections import Counter
from collections.abc import Mapping

from attn_export.integer.graph import PRODUCTS, IntegerGraph, Node

# Cycles to start, and for each value, as Vela estimates them for an Ethos-U55-128.
_CYCLES = {"mul": (100, 0.75), "masked": (100, 0.75), "transpose": (100, 0.4), "max_pool": (100, 0.75)}
_CYCLES |= dict.fromkeys(("sigmoid", "tanh", "rsqrt", "leaky_relu"), (1200, 1.3))
_CYCLES |= dict.fromkeys(("input", "ids", "constant", "reshape", "concat"), (0, 0.05))
_OTHERS, _CONVERSION = (100, 1.3), (800, 1.5)
WIDE = 1.15  # 16 bits cost the NPU next to nothing, but a processor more


def cycles(node: Node, bits: int) -> float:
    size = max(one.size for one in (node, *node.inputs[:1]))
    if node.kind in PRODUCTS:  # with few tokens, it waits for its weights from flash
        narrow = max(1.25 * node.values.size, node.size * max(len(node.values), 32) / 42)
    elif node.kind == "matmul":
        narrow = (node.size * (3 + 0.8 * node.inputs[0].shape[-1]) + 110 * node.shape[-1]) * bits / 8
    elif node.kind == "softmax":
        narrow = size * (10 + 280 / node.shape[-1])
    else:
        start, each = _CYCLES.get(node.kind, _OTHERS)
        narrow = start + each * size
    return narrow * (WIDE if bits == 16 else 1)


def conversion_cycles(node: Node) -> float:
    return _CONVERSION[0] + _CONVERSION[1] * node.size


BYTES_A_SCALE, BYTES_AN_OPERATOR = 8, 180


def arena_bytes(graph: IntegerGraph, widths: Mapping[Node, int]) -> int:
    """The tensors that are alive at the worst moment, and what TFLite Micro keeps of each operator."""
    uses, alive, peak = Counter(one for node in graph.nodes for one in node.inputs), 0, 0
    sizes = {node: node.size * widths[node] // 8 * (node.kind != "constant") for node in graph.nodes}
    for node in graph.nodes:
        copies = sum(
            one.size * widths[node] // 8
            for one in set(node.inputs)
            if sizes[one] and widths[one] != widths[node]
        )
        alive += sizes[node]
        peak = max(peak, alive + copies * (node.kind != "softmax"))
        uses.subtract(node.inputs)
        alive -= sum(sizes[one] for one in set(node.inputs) if not uses[one])
    scales = sum(node.shape[-1] for node in graph.nodes if node.kind in PRODUCTS)
    return peak + BYTES_A_SCALE * scales + BYTES_AN_OPERATOR * sum(bool(node.inputs) for node in graph.nodes)
