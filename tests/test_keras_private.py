"""What we assume of Keras's private API. Run this on a Keras release before allowing it in pyproject.toml."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import attn_export
from attn_export.model import keras_private as private
from attn_export.model.keras_releases import adapt

X = tf.ones((2, 3, 4))


class Outer(layers.Layer):
    def __init__(self):
        super().__init__()
        self.direct = layers.Dense(4)
        self.nested = {"list": [keras.Sequential([layers.Dense(4)])]}
        self.learned = self.add_weight(shape=(4,))
        self.frozen = self.add_weight(shape=(4,), trainable=False)

    def call(self, x):
        return self.nested["list"][0](self.direct(x))


def test_sublayers_are_the_direct_ones_wherever_they_are_kept():
    outer = Outer()
    assert set(private.sublayers(outer)) == {outer.direct, outer.nested["list"][0]}


def test_own_variables_leave_out_the_sublayers():
    outer = Outer()
    outer(X)
    assert list(map(id, private.own_variables(outer))) == [id(outer.learned), id(outer.frozen)]


def test_takes_training():
    assert private.takes_training(layers.Dropout(0.5)) and not private.takes_training(Outer())


def test_input_structure_is_as_the_caller_passes_it():
    a, b = keras.Input((4,)), keras.Input((4,))
    keyed = private.input_structure(keras.Model({"b": b, "a": a}, a + b))
    assert keyed["a"] is a and keyed["b"] is b
    assert list(map(id, private.input_structure(keras.Model([b, a], a + b)))) == [id(b), id(a)]
    assert private.input_structure(keras.Sequential([a, layers.Dense(2)])) is a


def test_built_shapes():
    outer = Outer()
    assert private.built_shapes(outer) == []
    outer(X)
    assert private.built_shapes(outer) == [(2, 3, 4)]
    (add := layers.Add())([X, X])
    assert private.built_shapes(add) == [[(2, 3, 4)] * 2]


def test_computes_as_sees_each_step_of_attention():
    stock = layers.MultiHeadAttention
    assert private.computes_as(type("Renamed", (stock,), {})(2, 2), stock)
    steps, waiting = set(), ["call"]
    while waiting:
        steps.add(step := waiting.pop())
        called = re.findall(r"self\.(_\w+)\(", inspect.getsource(getattr(stock, step)))
        waiting += [name for name in called if name not in steps and hasattr(stock, name)]
    assert len(steps) > 3
    for step in steps:
        assert not private.computes_as(type("Changed", (stock,), {step: lambda self, x: x})(2, 2), stock), (
            step
        )


def test_get_keras_mask_and_set_keras_mask_are_what_layers_use():
    embedded = layers.Embedding(3, 4, mask_zero=True)(tf.constant([[1, 2, 0]]))
    assert np.asarray(private.get_keras_mask(embedded)).tolist() == [[True, True, False]]
    x = tf.constant([[[1.0], [3.0], [8.0]]])
    for mask, mean in ((private.get_keras_mask(embedded), 2), (None, 4)):
        private.set_keras_mask(x, mask)
        assert layers.GlobalAveragePooling1D()(x) == mean


def test_graph_of_is_what_the_model_runs():
    dense = layers.Dense(2)
    sequential = keras.Sequential([keras.Input((4,)), dense])
    functional = keras.Model(sequential.inputs, sequential.outputs)
    assert dense in private.graph_of(sequential).operations and private.graph_of(functional) is functional
    assert private.graph_of(dense) is private.graph_of(keras.Sequential([dense])) is None


def test_policy_override_decides_how_a_layer_computes():
    dense = layers.Dense(2, dtype="mixed_float16")
    assert dense(X).dtype == tf.float16
    vars(dense).update(private.policy_override(keras.DTypePolicy("float32")))
    np.testing.assert_allclose(dense(X), X @ dense.kernel.value, rtol=1e-6)


def test_input_conversion_is_a_graphs_only_cast():
    half = keras.Input((3, 4), dtype="float16")
    model = keras.Model(half, layers.Rescaling(1)(half))
    graph, x = private.graph_of(model), X / 3
    name, convert = private.input_conversion(graph)
    assert convert([x])[0].dtype == tf.float16 and not np.array_equal(model(x), x)
    vars(graph)[name] = list
    np.testing.assert_array_equal(model(x), x)


def test_without_input_checks_a_model_takes_another_length():
    model = keras.Sequential([keras.Input((9, 4)), layers.Dense(2)])
    with pytest.raises(ValueError, match="incompatible"):
        private.graph_of(model)(X)
    for one in (model, private.graph_of(model)):
        vars(one).update(private.without_input_checks())
    assert model(X).shape[1] == private.graph_of(model)(X).shape[1] == X.shape[1]


def test_with_lookup_table_asks_only_that_table():
    layer, x = layers.IntegerLookup(vocabulary=[5, 9]), tf.constant([9, 5], tf.int64)
    twin = private.with_lookup_table(layer, SimpleNamespace(lookup=lambda x: x * 2))
    assert (twin.call(x).numpy().tolist(), layer(x).numpy().tolist()) == ([18, 10], [2, 1])


def test_every_function_has_a_contract_and_no_other_module_imports_private_api():
    own = Path(__file__).read_text()
    functions = [name for name, _ in inspect.getmembers(private, inspect.isfunction) if name[0] != "_"]
    assert [name for name in functions if f"private.{name}(" not in own] == []
    modules = Path(attn_export.__file__).parent.rglob("*.py")
    importing = [one.name for one in modules if re.search(r"(from|import) keras\.src", one.read_text())]
    assert importing == ["keras_private.py"]


def test_earlier_names():
    entry = {"module": "keras.initializers", "class_name": "OrthogonalInitializer", "config": {}}
    with private.earlier_names():
        assert isinstance(keras.saving.deserialize_keras_object(entry), keras.initializers.Orthogonal)


def test_zeroes_masked_weights():
    layer, nothing = layers.MultiHeadAttention(2, 2), tf.zeros((2, 3, 3), tf.bool)
    for zeroes in (True, False):
        _, weights = layer(X, X, attention_mask=nothing, return_attention_scores=True)
        assert private.zeroes_masked_weights(layer) == (not np.any(weights)) == zeroes
        adapt(layer, (3, 9))


def test_attention_axes():
    x = keras.Input((3, 4, 8))
    for given, axes in ((None, (1, 2)), (2, (2,)), (-2, (2,))):
        layer = keras.layers.MultiHeadAttention(2, 4, attention_axes=given)
        layer(x, x)
        assert private.attention_axes(layer) == axes
