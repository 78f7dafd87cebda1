"""What we assume of TensorFlow's private API. Run this on a release before allowing it in pyproject.toml."""

import inspect
import re
from pathlib import Path

import tensorflow as tf

import attn_export
from attn_export.model import tf_private as private


def traced(function, **settings):
    return tf.function(function, autograph=False, **settings).get_concrete_function(tf.TensorSpec([3]))


def test_static_value_follows_constants_and_shapes_only():
    with private.scratch_graph():
        x = tf.compat.v1.placeholder(tf.float32, [3])
        total = tf.reduce_sum(tf.range(tf.shape(x)[0]))
        assert tf.get_static_value(total) is None and private.static_value(total) == 3
        assert private.static_value(x + 1) is None
    assert tf.executing_eagerly()


def test_inner_graphs_are_the_branches():
    graph = traced(lambda x: tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: tf.cos(x))).graph
    bodies = [body for operation in graph.get_operations() for body in private.inner_graphs(operation)]
    assert [body.outputs[0].op.inputs[0].op.type for body in bodies] == ["Cos", "Sin"]


def test_replacing_outputs_changes_traces_while_it_lasts():
    x = tf.zeros(3)
    with private.replacing_outputs(lambda op: [tf.cos(*op.inputs)] if op.type == "Sin" else None):
        replaced = traced(lambda x: tf.sin(x))
        assert tf.sin(x)[0] == 0
    assert (replaced(x)[0], traced(lambda x: tf.sin(x))(x)[0]) == (1, 0)


def test_custom_call_has_its_name_and_shape():
    with private.scratch_graph():
        y = private.custom_call("7", [tf.zeros(3)], [2, 5], tf.float32)
    assert (y.op.type, y.op.get_attr("target_name"), y.shape) == ("XlaCustomCall", b"7", [2, 5])


def test_frozen_graph_def_has_no_variables_and_nothing_compiled():
    weight, compiled = tf.Variable(2.0), traced(lambda x: tf.sin(x), jit_compile=True)
    function = traced(lambda x: compiled(x) * weight)
    assert "_XlaMustCompile" in str(function.graph.as_graph_def())
    graph, (output,) = private.frozen_graph_def(function)
    assert not re.search("_XlaMustCompile|DT_RESOURCE", str(graph))
    assert output.removesuffix(":0") in [node.name for node in graph.node]


def test_name_override():
    variable = tf.Variable(1.0, name="_block")
    vars(variable).update(private.name_override("weights"))
    assert variable.name == "weights:0"


def test_every_function_has_a_contract_and_no_other_module_uses_private_api():
    own = Path(__file__).read_text()
    functions = [name for name, one in vars(private).items() if inspect.getmodule(one) is private]
    assert [name for name in functions if f"private.{name}(" not in own] == []
    pattern = r"tensorflow\.(python|compiler)|__internal__|(graph|operation|\bop)\._[a-z]\w+\("
    modules = Path(attn_export.__file__).parent.rglob("*.py")
    assert [one.name for one in modules if re.search(pattern, one.read_text())] == ["tf_private.py"]
