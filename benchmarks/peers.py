"""The stock tools, each with the settings that suit attention best."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import onnx
import tensorflow as tf
import tf2onnx
from huggingface_hub import hf_hub_download
from litert_quantizer import quantizer, recipe
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from attn_export.formats.onnx.frozen_graph import frozen
from attn_export.model.patches import overridden, walk
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle import vectors
from benchmarks.worker import LENGTH_STEP
from benchmarks.workloads import Workload

Maker = Callable[[Workload, Path], object]
PUBLISHED = "Xenova/all-MiniLM-L6-v2"


def _function(workload: Workload, lengths: Any = None) -> Any:
    signature = workload.original.signature
    specs = [
        tf.TensorSpec(
            signature.shape(one, signature.batch, lengths or signature.graphs[-1]), one.dtype, one.name
        )
        for one in signature.inputs
    ]

    def forward(*tensors: Any) -> Any:
        return workload.original.forward(
            {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}
        )

    return tf.function(forward, input_signature=specs, autograph=False)


def _feeds(workload: Workload) -> list[Arrays]:
    signature = workload.original.signature
    padded = (inputs.pad(signature, one, signature.graphs[-1]) for one in workload.calibration[:64])
    return [inputs.take_rows(one, [0] * signature.batch) for one in padded]


def _converter(mode: str, workload: Workload, path: Path, lengths: Any = None) -> None:
    concrete, holder = _function(workload, lengths).get_concrete_function(), tf.Module()
    holder.function, holder.captured = concrete, list(concrete.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], holder)
    if mode != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "full":
        converter.representative_dataset = lambda: iter(_feeds(workload))
    path.write_bytes(converter.convert())


def _by_length(mode: str, workload: Workload, path: Path) -> None:
    """A folder with a file for each length, so that a text is padded by less than one step."""
    path.mkdir()
    longest = max(
        feed["input_ids"].shape[1]
        for feed in vectors.unpack(workload.vectors_file.read_bytes())[vectors.INPUT]
    )
    for length in range(LENGTH_STEP, longest + LENGTH_STEP, LENGTH_STEP):
        _converter(mode, workload, path / f"{length}.tflite", (length,))


def recurrent_layers(workload: Workload) -> list[Any]:
    return [one for one in walk(workload.original.root).values() if isinstance(one, keras.layers.RNN)]


def _unrolled(make: Maker, workload: Workload, path: Path) -> None:
    with overridden((layer, {"unroll": True}) for layer in recurrent_layers(workload)):
        make(workload, path)


def _quantizer(algorithm: str, bits: int, workload: Workload, path: Path) -> None:
    rules = recipe._dynamic_wix_afp32(bits, operation_name="FULLY_CONNECTED", algorithm_key=algorithm)
    tool = quantizer.Quantizer(str(file_of("TFLite float", workload)), rules)
    calibrated = (
        tool.calibrate({"serving_default": _feeds(workload)}, num_threads=2)
        if tool.need_calibration
        else None
    )
    path.write_bytes(tool.quantize(calibrated).quantized_model)


def _tf2onnx(workload: Workload, path: Path) -> None:
    function = _function(workload)
    model = tf2onnx.convert.from_function(function, function.input_signature, opset=17)[0]
    if len(model.graph.input) > len(function.input_signature):  # it took a captured constant for an input
        model = tf2onnx.convert.from_graph_def(**frozen(function), opset=17)[0]
    onnx.save(model, path)


def _download(file: str, workload: Workload, path: Path) -> None:
    shutil.copy(hf_hub_download(PUBLISHED, file), path)


def _optimized(base: str, workload: Workload, path: Path) -> None:
    optimizer.optimize_model(str(file_of(base, workload)), opt_level=0).save_model_to_file(str(path))


def _prepared(base: str, workload: Workload, path: Path) -> None:
    """The step that onnxruntime's manual puts before quantizing."""
    quantization.quant_pre_process(file_of(base, workload), path, skip_symbolic_shape=True)


def _dynamic(base: str, workload: Workload, path: Path, **settings: Any) -> None:
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        file_of(base, workload), path, per_channel=True, extra_options=extra, **settings
    )


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Arrays]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _static(base: str, workload: Workload, path: Path, **settings: Any) -> None:
    unsigned = {
        "activation_type": quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(
        file_of(base, workload), path, _Reader(_feeds(workload)), per_channel=True, **unsigned | settings
    )


def _ort_int4(workload: Workload, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(file_of("ONNX float", workload))
    tool = MatMulNBitsQuantizer(model, block_size=128, is_symmetric=True, accuracy_level=4)
    tool.process()
    onnx.save(tool.model.model, path)


_UINT8: dict[str, Any] = {
    "weight_type": quantization.QuantType.QUInt8
}  # unlike int8, it cannot saturate on AVX2
# Its dynamic convolution is slower than float.
_PRODUCTS: dict[str, Any] = {"op_types_to_quantize": ["MatMul", "Gather"]}
_WEIGHTED: dict[str, Any] = {"op_types_to_quantize": ["Conv", "Gather", "Gemm", "MatMul"]}
TFLITE: dict[str, Maker] = {
    "TFLite float": partial(_converter, "float"),
    "TFLite dynamic": partial(_converter, "dynamic"),
    "TFLite float, unrolled": partial(_unrolled, partial(_converter, "float")),
    "TFLite dynamic, unrolled": partial(_unrolled, partial(_converter, "dynamic")),
    "TFLite full int8, unrolled": partial(_unrolled, partial(_converter, "full")),
    "TFLite float, free length": partial(_converter, "float", lengths=(None,)),
    "TFLite dynamic, free length": partial(_converter, "dynamic", lengths=(None,)),
    "TFLite dynamic, by length": partial(_by_length, "dynamic"),
    "TFLite full int8": partial(_converter, "full"),
    "litert-quantizer dynamic": partial(_quantizer, "min_max_uniform_quantize", 8),
    "litert-quantizer Hadamard": partial(_quantizer, "DECOMPOSED_HADAMARD_ROTATION", 8),
    "litert-quantizer GPTQ": partial(_quantizer, "GPTQ", 8),
    "litert-quantizer int4": partial(_quantizer, "min_max_uniform_quantize", 4),
    "litert-quantizer int4 Hadamard": partial(_quantizer, "DECOMPOSED_HADAMARD_ROTATION", 4),
    "litert-quantizer int4 GPTQ": partial(_quantizer, "GPTQ", 4),
}
ONNX: dict[str, Maker] = {
    "ONNX float": _tf2onnx,
    "ORT dynamic": partial(_dynamic, "ONNX float"),
    "ORT dynamic uint8": partial(_dynamic, "ONNX float", **_UINT8),
    "ORT dynamic 7-bit": partial(_dynamic, "ONNX float", reduce_range=True),
    "ONNX float, prepared": partial(_prepared, "ONNX float"),
    "ORT dynamic, products": partial(_dynamic, "ONNX float, prepared", **_PRODUCTS),
    "ORT dynamic uint8, products": partial(_dynamic, "ONNX float, prepared", **_PRODUCTS, **_UINT8),
    "ONNX float, unrolled": partial(_unrolled, _tf2onnx),
    "ORT dynamic, unrolled": partial(_dynamic, "ONNX float, unrolled", **_PRODUCTS),
    "ORT dynamic uint8, unrolled": partial(_dynamic, "ONNX float, unrolled", **_PRODUCTS, **_UINT8),
    "ORT static": partial(_static, "ONNX float"),
    "ORT static, products": partial(_static, "ONNX float, prepared", **_WEIGHTED),
    "ORT static, unrolled": partial(_static, "ONNX float, unrolled", **_WEIGHTED),
    "ORT optimizer": partial(_optimized, "ONNX float"),
    "ORT optimizer dynamic": partial(_dynamic, "ORT optimizer"),
    "ORT int4": _ort_int4,
    "published float": partial(_download, "onnx/model.onnx"),
    "published int8": partial(_download, "onnx/model_quantized.onnx"),
    "published, optimizer": partial(_optimized, "published float"),
    "published, optimizer 7-bit": partial(_dynamic, "published, optimizer", reduce_range=True),
}


def file_of(name: str, workload: Workload) -> Path:
    path = workload.folder / f"{name.replace(' ', '-')}.{'tflite' if name in TFLITE else 'onnx'}"
    if not path.exists():
        (TFLITE | ONNX)[name](workload, path)
    return path
