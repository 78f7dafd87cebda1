"""Keep `where` a choice. tf2onnx makes a weighted sum of it, which NaN on the other side spoils."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto
from tf2onnx.onnx_opset.controlflow import Select


def _select(graph: Any, node: Any, name: str, arguments: list[Any]) -> None:
    if graph.get_dtype(node.output[0]) == TensorProto.FLOAT:
        node.set_attr("handles_nan", True)
    Select.version_9(graph, node)


def handlers() -> dict[str, Any]:
    """For `custom_op_handlers`, which tf2onnx adds to."""
    return {kind: (_select, []) for kind in ("Select", "SelectV2")}
