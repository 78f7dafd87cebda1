"""Whole Keras models, against Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import attn_runtime
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests import user_code
from tests.reference import normal, snr

IDS = np.random.default_rng(0).integers(1, 200, (40, 12))


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=[("float32", 95), ("int8", 28)], ids=["float32", "int8"])
def matches(request, deploy, format):
    """Export a model, and compare every output with Keras on a feed."""
    precision, least = request.param

    def matches(model, feed, expected=None, **options):
        deployed = deploy(model, format=format, precision=precision, **options)
        expected, actual = (
            keras.tree.flatten(model(feed) if expected is None else expected),
            deployed.run(feed),
        )
        assert min(snr(*pair) for pair in zip(expected, actual.values(), strict=True)) > least
        assert set(deployed.variant.sites.values()) == {precision}
        return deployed

    return matches


@pytest.mark.slow
def test_attention_inside_a_users_block(matches):
    deployed = matches(user_code.tutorial_classifier(), IDS[:8].astype(np.float32), calibration=IDS[8:])
    assert len(deployed.variant.sites) == 5
    assert deployed.variant.parity["task"]["top1_agreement"] > 0.8
    assert list(deployed.run({"ids": IDS})) == ["topic"]
    with pytest.raises(AttnError, match=r"'ids' has values from .* expected 0 to 199"):
        deployed.run(IDS + 100)


@pytest.mark.slow
def test_implicit_masks_get_several_lengths(matches):
    deployed = matches(
        user_code.masked_classifier(), (IDS[:4] * (np.arange(12) < [[12], [5], [1], [9]])).astype(np.int32)
    )
    assert (deployed.signature.lengths, deployed.signature.pads) == ((16, 32, 64, 128), True)


def test_padded_positions_match_keras_too(matches):
    ids = keras.Input((12,), dtype="int32")
    x = layers.Embedding(200, 64, "normal", mask_zero=True)(ids)
    outputs = layers.MultiHeadAttention(4, 16, bias_initializer="normal")(x, x, return_attention_scores=True)
    plain = layers.MultiHeadAttention(4, 16, bias_initializer="normal")(
        *[layers.Embedding(200, 64, "normal", mask_zero=True)(ids)] * 2
    )
    matches(
        keras.Model(ids, [*outputs, plain]), (IDS[:3] * (np.arange(12) < [[12], [5], [0]])).astype(np.int32)
    )


@pytest.mark.slow
def test_shared_layers_cross_attention_and_a_pair_mask(matches):
    given = {
        "a": keras.Input((6, 64)),
        "b": keras.Input((9, 64)),
        "pair_mask": keras.Input((6, 9), dtype="bool"),
    }
    shared, norm = layers.MultiHeadAttention(3, 10, use_bias=False), layers.Dense(128)
    a, b = shared(given["a"], given["a"], use_causal_mask=True), shared(given["b"], given["b"])
    crossed = layers.MultiHeadAttention(2, 16)(a, b, attention_mask=given["pair_mask"])
    model = keras.Model(given, {"crossed": norm(crossed), "memory": norm(b)})
    feed, data = (
        {
            "a": normal(rows, 6, 64, seed=rows),
            "b": normal(rows, 9, 64, seed=rows),
            "pair_mask": normal(rows, 6, 9) > -0.5,
        }
        for rows in (2, 20)
    )
    deployed = matches(model, feed, calibration=data)
    assert [spec.name for spec in deployed.signature.outputs] == ["crossed", "memory"]
    assert sum(site.endswith("/kv") for site in deployed.variant.sites) == 1


@pytest.mark.slow
def test_nested_sequential_models_and_constant_tokens(matches):
    inner = keras.Sequential(
        [layers.LayerNormalization(epsilon=1e-12, beta_initializer="normal"), user_code.TransformerBlock()]
    )
    x = normal(2, 8, 64)
    x[0, 2], x[1, 3] = 0, 4
    model = keras.Sequential([keras.Input((None, 64)), inner, layers.Dense(130)])
    # Keras 3.15's own norm rounds away its offset at a constant token, so that step is done here.
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
    expected = model.layers[1](inner.layers[1](normed + inner.layers[0].beta.numpy()))
    matches(model, x, expected, calibration=normal(20, 8, 64, seed=2))


@pytest.mark.slow
def test_convolutions_and_einsum(matches):
    assert (
        len(
            matches(
                user_code.image_model(), normal(2, 12, 12, 16), calibration=normal(16, 12, 12, 16, seed=2)
            ).variant.sites
        )
        == 6
    )


def test_a_subclassed_model(matches):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.attention = user_code.SelfAttention(4, 64)

        def call(self, x):
            return x + self.attention(x)[0]

    model, x = Model(), normal(3, 10, 64)
    model(x)
    matches(model, x, calibration=normal(20, 10, 64, seed=2))


def test_an_explicit_mask_input_and_a_fixed_batch(deploy, format):
    x, mask = (
        keras.Input((None, 64), batch_size=3, name="x"),
        keras.Input((None,), batch_size=3, dtype="int32", name="mask"),
    )
    model = keras.Model(
        [x, mask],
        layers.MultiHeadAttention(4, 16, name="y")(x, x, attention_mask=keras.ops.expand_dims(mask, 1)),
    )
    deployed, feed = deploy(model, format=format, seq_len=[8, 16]), normal(3, 11, 64)
    assert (deployed.signature.batch, deployed.signature.mask) == (3, "mask")
    assert snr(model([feed, np.ones((3, 11), np.int32)]), deployed.run(feed)["y"]) > 95


@pytest.mark.slow
def test_a_recurrent_layer_passes_through(deploy, format):
    model = keras.Sequential(
        [keras.Input((6, 64)), user_code.TransformerBlock(), layers.GRU(8, name="state")]
    )
    x = normal(2, 6, 64)
    assert snr(model(x), deploy(model, format=format, precision="int8").run(x)["state"]) > 25


def test_what_cannot_convert_is_refused_by_name(export, format):
    class Spectrum(layers.Layer):
        def call(self, x):
            return tf.linalg.svd(x, compute_uv=False)

    model = keras.Sequential(
        [keras.Input((6, 64)), user_code.TransformerBlock(), Spectrum(name="my_spectrum")]
    )
    with pytest.raises(AttnError, match="layer 'my_spectrum' uses Svd"):
        export(model, format=format)


def test_lengths_must_be_known_and_possible(export):
    free = keras.Sequential([keras.Input((None, 64)), user_code.TransformerBlock()])
    for model, options, message in (
        (free, {}, "Give --seq-len"),
        (user_code.tutorial_classifier(), {"seq_len": 20}, "is fixed at"),
    ):
        with pytest.raises(AttnError, match=message):
            export(model, **options)
    with pytest.raises(AttnError, match="length 7; this model takes 8"):
        attn_runtime.load(export(free, seq_len=8).bundle).run(normal(1, 7, 64))


def test_the_description_counts_attention_that_cannot_be_exported_alone():
    x = keras.Input((4, 8))
    y = layers.Dense(8)(x)
    for output, ending in ((y, "72 weights"), (layers.Attention()([y, y]), "1 attention layer(s)")):
        assert open_source(keras.Model(x, output), Options(), None).description.endswith(ending)
