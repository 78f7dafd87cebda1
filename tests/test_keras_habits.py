"""Mixed precision, several free lengths, loops, and failures that must name their real cause."""

import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import attn_export
import attn_runtime
from attn_export.data.dataset import open_data
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests import user_code
from tests.checkpoints import checkpoint
from tests.reference import normal, snr
from tests.zoo.parts import ClassToken, global_policy, tokens

X = normal(3, 6, 16)


def attend(x, memory=None, **call):
    return layers.MultiHeadAttention(2, 8)(x, x if memory is None else memory, **call)


def model_of(body, shape=(6, 16)):
    x = keras.Input(shape, name="x")
    return keras.Model(x, body(x))


def only(outputs):
    (output,) = outputs.values()
    return output


def narrow_and_wide(policy):
    def body(x):
        x = layers.Dense(16)(x)
        x = keras.Sequential([keras.Input((6, 16), dtype=x.dtype), layers.LayerNormalization()])(x)
        x = user_code.TransformerBlock(16)(ClassToken()(x * ops.cast(ops.sigmoid(x), x.dtype)))
        return layers.Dense(4)(layers.BatchNormalization()(x))

    with global_policy(policy):
        narrow = model_of(body)
    wide = model_of(body)
    wide.set_weights(narrow.get_weights())
    return narrow, wide


@pytest.mark.slow
def test_mixed_precision_is_exported_from_its_float32_weights(deploy, format):
    narrow, wide = narrow_and_wide("mixed_float16")
    before = narrow(X)
    with global_policy("mixed_bfloat16"):
        deployed = deploy(narrow, format=format)
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert snr(wide(X), only(deployed.run(X))) > 100 > snr(wide(X), np.float32(before))
    assert before.dtype == narrow(X).dtype == tf.float16 and np.array_equal(before, narrow(X))


@pytest.mark.zoo
def test_mixed_bfloat16_from_a_file_in_int8(deploy, tmp_path, format):
    def body(x):
        return layers.Dense(600)(layers.LayerNormalization()(attend(layers.Embedding(600, 16)(x))))

    with global_policy("mixed_bfloat16"):
        narrow = keras.Model(ids := keras.Input((6,), dtype="int32"), body(ids))
    wide, x = keras.Model(ids, body(ids)), np.arange(12).reshape(2, 6)
    wide.set_weights(narrow.get_weights())
    narrow.save(tmp_path / "m.keras")
    assert snr(wide(x), only(deploy(tmp_path / "m.keras", format=format, precision="int8").run(x))) > 28


def test_weights_that_are_not_float32_are_refused_by_name(export):
    with pytest.raises(AttnError, match="layer 'mine' has the dtype policy bfloat16; expected float32"):
        export(model_of(lambda x: layers.Dense(2, dtype="bfloat16", name="mine")(attend(x))))


def test_another_thread_keeps_its_precision_meanwhile():
    seen = []

    class Spy(layers.Dense):
        def call(self, x):
            with ThreadPoolExecutor() as other:
                seen.append((self.compute_dtype, other.submit(lambda: self.compute_dtype).result()))
            return super().call(x)

    open_source(model_of(Spy(2, dtype="mixed_float16")), Options(), None)
    assert seen[-1] == ("float32", "float16")


@pytest.mark.zoo
def test_a_global_policy_does_not_reach_the_layers_that_we_build(export, tmp_path):
    source = checkpoint(tmp_path, "bert-mean")
    plain = export(source, seq_len=8).bundle
    with global_policy("mixed_float16"):
        under_policy = export(source, seq_len=8).bundle
    for file in ("model.tflite", "vectors.npz"):
        assert (plain / file).read_bytes() == (under_policy / file).read_bytes()


def translator():
    names = ("source", "source_mask", "target", "target_mask")
    given = {name: keras.Input((None,), dtype="int32", name=name) for name in names}
    source, target = (layers.Embedding(200, 16, "normal")(given[name]) for name in names[::2])
    sees_source, sees_target = (given[name][:, None] for name in names[1::2])
    x = attend(target, attention_mask=sees_target, use_causal_mask=True)
    memory = attend(source, attention_mask=sees_source)
    return keras.Model(given, {"next": attend(x, memory, attention_mask=sees_source)})


def pairs(rows, source, target):
    random = np.random.default_rng(rows)
    given = {"source": tokens(source)(random, rows), "target": tokens(target)(random, rows)}
    return given | {f"{name}_mask": np.ones_like(ids) for name, ids in given.items()}


@pytest.mark.zoo
def test_two_free_lengths(export, format):
    model = translator()
    bundle = export(model, format=format, calibration=pairs(12, 40, 9)).bundle
    deployed = attn_runtime.load(bundle)
    axes = [(axis.name, axis.lengths, axis.pads) for axis in deployed.signature.axes]
    assert axes == [("seq", (32, 40), True), ("seq_2", (9,), True)]
    for lengths in ((37, 3), (4, 9)):
        feed = pairs(2, *lengths)
        assert (
            snr(
                model(feed)["next"], deployed.run({name: feed[name] for name in ("source", "target")})["next"]
            )
            > 95
        )
    assert attn_export.check_data(bundle, pairs(3, 5, 7), source=model).parity.passed


def test_which_free_axes_go_together():
    def shapes(model, data=None, **options):
        signature = open_source(model, Options(**options), data and open_data(data)).signature
        return [spec.shape[1:] for spec in signature.inputs], [axis.lengths for axis in signature.axes]

    assert shapes(translator()) == ([("seq",), ("seq",), ("seq_2",), ("seq_2",)], [(32, 128)] * 2)
    image = model_of(lambda x: attend(layers.Reshape((-1, 16))(layers.Conv2D(16, 2)(x))), (None, None, 3))
    assert shapes(image, [normal(5, 7, 3)]) == ([("seq", "seq_2", 3)], [(5,), (7,)])
    x, square = keras.Input((None, 16)), keras.Input((None, None), dtype="bool")
    tied = keras.Model([x, square], attend(x, attention_mask=square))
    assert shapes(tied, seq_len=6) == ([("seq", 16), ("seq", "seq")], [(6,)])
    with pytest.raises(AttnError, match="2 free lengths, so --seq-len asks for 25 graphs"):
        shapes(translator(), seq_len=[1, 2, 3, 4, 5])


@pytest.mark.parametrize("takes_a_pair", [True, False])
def test_a_subclassed_model_gets_its_inputs_as_it_took_them(takes_a_pair):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(2, 8)

        def call(self, inputs):
            x, memory = inputs if takes_a_pair else [inputs["x"]] * 2
            return self.attention(x, memory)

    model, named = Model(), {"x": X, "memory": normal(3, 4, 16)} if takes_a_pair else {"x": X}
    expected = model(tuple(named.values()) if takes_a_pair else named)
    assert snr(expected, only(open_source(model, Options(), open_data(named)).expected(named))) > 100


@pytest.mark.zoo
def test_other_types_of_input(deploy, format):
    given = {name: keras.Input((6, 16), dtype=name, name=name) for name in ("float64", "int16", "int8")}
    model = keras.Model(given, attend(layers.Add()([layers.Rescaling(0.02)(one) for one in given.values()])))
    feed = {name: (30 * X).astype(name) for name in given}
    assert snr(model(feed), only(deploy(model, format=format).run(feed))) > 95


class Greedy(layers.Layer):
    """Decodes a fixed number of tokens in a loop."""

    def __init__(self, grows):
        super().__init__()
        self.grows, self.table, self.scores = grows, layers.Embedding(600, 16, "normal"), layers.Dense(600)
        self.attention = layers.MultiHeadAttention(2, 8)

    def best(self, ids, memory):
        x = self.table(ids)
        return ops.argmax(self.scores(9 * x + self.attention(x, memory)), -1)

    def build(self, shape):
        self.best(tf.zeros((1, 1), tf.int32), tf.zeros((1, *shape[1:])))

    def call(self, memory):
        def step(index, ids):
            best = self.best(ids, memory)
            if self.grows:
                return index + 1, tf.concat([ids, best[:, -1:]], 1)
            return index + 1, tf.where(tf.range(5) == index + 1, tf.roll(best, 1, 1), ids)

        ids = tf.ones((tf.shape(memory)[0], 1 if self.grows else 5), tf.int32)
        shapes = (tf.TensorShape([]), tf.TensorShape([ids.shape[0], None if self.grows else 5]))
        return tf.while_loop(lambda index, ids: index < 4, step, (0, ids), shapes)[1]


@pytest.mark.zoo
@pytest.mark.parametrize("grows", [False, True])
def test_a_decoding_loop(deploy, format, grows):
    keras.utils.set_random_seed(0)
    model = model_of(Greedy(grows))
    expected = model.predict(X, verbose=0)
    assert len(np.unique(expected)) > 5
    np.testing.assert_array_equal(only(deploy(model, format=format).run(X)), expected)


def after_attention(layer):
    stack = [user_code.TransformerBlock(16), layer, layers.Activation("tanh")]
    return keras.Sequential([keras.Input((6, 16), batch_size=1), *stack])


def assert_real_cause(error, pattern):
    assert re.search(pattern, str(error.value)), error.value
    assert not re.search("doctor|precision|Hugging", str(error.value)), error.value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(4, stateful=True, name="mine"), "layer 'mine' .* changes its own state"),
        (
            lambda: layers.Lambda(lambda x: tf.boolean_mask(x, x[0, :, 0] > 0, axis=1), name="mine"),
            "depends on the input's values, since layer 'mine' selects",
        ),
    ],
)
def test_a_model_that_no_file_can_match(export, make, message):
    with pytest.raises(AttnError) as error:
        export(after_attention(make()))
    assert_real_cause(error, message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "function", "message"),
    [
        ("tflite", lambda x: tf.math.real(tf.signal.rfft2d(x)), "IsPowerOfTwo"),
        ("onnx", lambda x: tf.cast(tf.math.erf(tf.cast(x, tf.float64)), tf.float32), "Erf"),
    ],
)
def test_a_file_that_does_not_load_is_traced_to_its_layer(export, format, function, message):
    with pytest.raises(AttnError) as error:
        export(after_attention(layers.Lambda(function, name="mine")), format=format)
    assert_real_cause(error, f"layer 'mine' cannot be exported as {format}: .*{message}")


def repeated(x):
    """Each position as often as its first value says, cut or padded to ten."""
    x = tf.repeat(x, tf.cast(2 * tf.abs(x[0, :, 0]), tf.int32), axis=1)[:, :10]
    return tf.pad(x, [(0, 0), (0, 10 - tf.shape(x)[1]), (0, 0)])


@pytest.mark.slow
def test_a_stated_shape_and_one_hot_of_a_single_index(deploy, format):
    def step(x):
        chosen = tf.one_hot(tf.argmax(x[0, 0]), 16, dtype=tf.int32)
        return tf.ensure_shape(repeated(x), [1, 10, 16]) + tf.cast(chosen, tf.float32)

    with pytest.raises(AttnError, match=r"'mine' selects or repeats by value.*tf\.ensure_shape"):
        deploy(after_attention(layers.Lambda(repeated, name="mine")))
    model, x = after_attention(layers.Lambda(step)), normal(1, 6, 16)
    assert snr(model(x), only(deploy(model, format=format).run(x))) > 95


@pytest.mark.slow
def test_a_step_that_selects_nothing(deploy, format):
    def step(x):
        return tf.ensure_shape(repeated(tf.tanh(x) / 4), [1, 10, 16])  # every count is 0

    given = keras.Input((6, 16), batch_size=1)
    model = keras.Model(given, layers.Lambda(step)(attend(given)) + given[:, :1])
    x = normal(1, 6, 16)
    assert snr(model(x), only(deploy(model, format=format).run(x))) > 95


def test_a_float32_file_that_misses_is_not_sent_to_a_wider_precision(export):
    with pytest.raises(attn_export.ParityError) as error:
        export(model_of(attend), min_snr=250)
    assert_real_cause(error, "lower --min-snr")


@pytest.mark.zoo
def test_indices_are_judged_by_agreement(export, format):
    keras.utils.set_random_seed(0)
    model = model_of(lambda x: ops.top_k(layers.Dense(200)(x + attend(x)), 5)[1], (12, 64))
    result, x = (
        export(model, format=format, precision="int8", calibration=normal(60, 12, 64, seed=5)),
        normal(16, 12, 64),
    )
    ours, theirs = only(attn_runtime.load(result.bundle).run(x)), model.predict(x, verbose=0)
    assert result.models[0].sites and set(result.models[0].sites.values()) == {"int8"}
    # Near ties swap places, which is far from any threshold in decibels.
    assert np.mean(ours[..., 0] == theirs[..., 0]) > 0.9 and snr(theirs, ours) < 25


def test_more_samples_are_not_asked_for_where_nothing_would_use_them(export):
    result = export(model_of(layers.Dense(4)), precision="int8", calibration=normal(40, 6, 16))
    assert not any("more samples" in note for note in result.notes)


def test_outputs_that_are_no_plain_numbers(export):
    with pytest.raises(AttnError, match="has type string; expected an array of real numbers"):
        export(model_of(lambda x: layers.Lambda(tf.strings.as_string)(attend(x))))
