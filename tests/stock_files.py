"""Files as the stock converters write them, traps included."""

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.tflite.graph import serialize
from tests.reference import normal

KERNEL = normal(64, 64)


def converted(function, mode="float", spec=None):
    holder = tf.Module()
    holder.function = tf.function(function, input_signature=[spec or tf.TensorSpec((4, 64))])
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [holder.function.get_concrete_function()], holder
    )
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    if mode != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "full":
        converter.representative_dataset = lambda: ([normal(4, 64, seed=seed)] for seed in range(4))
    return converter.convert()


def edited(content, edit):
    model = schema.ModelT.InitFromPackedBuf(content)
    edit(model)
    return serialize(model)


def dynamic():
    return converted(lambda x: x @ KERNEL, "dynamic")


def dynamic_with_a_lowered_version():
    return edited(dynamic(), lambda model: setattr(model.operatorCodes[0], "version", 9))


def static_without_a_bias():
    return converted(lambda x: tf.nn.softmax(x @ KERNEL), "full")


def flex():
    return converted(lambda x: tf.math.erf(x))


def lookup_with_a_scale_per_row():
    def rewrite(model):
        graph, code = model.subgraphs[0], model.operatorCodes[0]
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.EMBEDDING_LOOKUP
        operator, code.version = graph.operators[0], 3
        operator.inputs = operator.inputs[::-1].copy()
        table = graph.tensors[operator.inputs[1]]
        table.type, model.buffers[table.buffer].data = schema.TensorType.INT8, np.ones(64 * 64, np.uint8)
        table.quantization = schema.QuantizationParametersT(
            scale=np.ones(64, np.float32), zeroPoint=np.zeros(64, np.int64)
        )

    return edited(converted(lambda ids: tf.gather(KERNEL, ids), spec=tf.TensorSpec((4,), tf.int32)), rewrite)
