"""Each decomposition against the TensorFlow kernel that it stands for. test_zoo.py exports them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from attn_export.decompositions.registry import DECOMPOSITIONS, decomposed
from attn_export.model.tracing import ancestors
from tests.reference import normal, snr

IMAGES, VOLUMES = normal(2, 7, 9, 3), normal(2, 5, 4, 6, 4)
MANY = normal(2, 3, 2, 4, 3, 2, 2)
WIDE = np.float32([sign * 10.0**power for sign in (-1, 1) for power in np.arange(-7, 1.9, 0.05)])
NUMBERS = np.int64([[-4, 0, 1, 7, 7, 8, 2**40], [3, 3, 12, 13, -5, 0, 2]])


def both(function, x, native=()):
    """The decomposed result, the kernel's, and the operators that the decomposed one needs."""

    @tf.function(autograph=False)
    def traced(x):
        with decomposed(function if isinstance(function, layers.Layer) else layers.Identity(), native):
            return function(x)

    kinds = {one.type for one in ancestors(traced.get_concrete_function(x).outputs)}
    return traced(x).numpy(), np.asarray(function(tf.constant(x))), kinds


def patches(*settings):
    *sizes, padding = settings
    return lambda x: tf.image.extract_patches(x, *([1, *one, 1] for one in sizes), padding)


def as_pair(z):
    return tf.stack([tf.math.real(z), tf.math.imag(z)])


def filtered(x):
    z = tf.signal.fft(tf.cast(x, tf.complex64))
    z = tf.math.conj(z)[:, ::-1] * tf.constant(1 + 2j, tf.complex64) - tf.transpose(z, [0, 1, 2])
    return as_pair(tf.signal.ifft2d(z))


CASES = [
    ("ExtractImagePatches", patches((2, 3), (2, 3), (1, 1), "VALID"), IMAGES),
    ("ExtractImagePatches", patches((4, 2), (3, 1), (1, 3), "SAME"), IMAGES),
    ("ExtractImagePatches", patches((1, 1), (4, 5), (1, 1), "SAME"), IMAGES),
    ("MaxPool3D", lambda x: tf.nn.max_pool3d(x, (3, 2, 3), (2, 1, 2), "SAME"), VOLUMES),
    ("AvgPool3D", lambda x: tf.nn.avg_pool3d(x, (2, 3, 3), (2, 2, 1), "SAME"), VOLUMES),
    ("ResizeBicubic", lambda x: tf.image.resize(x, (12, 4), "bicubic"), IMAGES),
    ("ScaleAndTranslate", lambda x: tf.image.resize(x, (3, 14), "lanczos3", antialias=True), IMAGES),
    ("Cumprod", lambda x: tf.math.cumprod(x, 1), IMAGES),
    ("Cumprod", lambda x: tf.math.cumprod(x, -2, exclusive=True, reverse=True), IMAGES),
    ("BiasAdd", lambda x: ops.add(x, x * x), normal(1, 7, 1)),
    ("StridedSlice", lambda x: x[1, ::-2, None, ..., 1:, :, 0], MANY),
    ("Slice", lambda x: tf.slice(x, [0, 1, 0, 1, 0, 0, 1], [-1, 2, 1, 2, -1, 2, 1]), MANY),
    ("BitwiseAnd", lambda x: ops.argmax(x, 1) + 9 * ops.argmin(x, 1), IMAGES),
    *(("RFFT", lambda x, n=n: as_pair(tf.signal.rfft(x, [n])), normal(2, 300)) for n in (7, 263, 400, 2048)),
    ("RFFT", lambda x: tf.abs(tf.signal.stft(x, 255, 128)), normal(2, 900)),
    *(("IRFFT", lambda x, n=n: ops.irfft((x, x * x), n), normal(2, 9)) for n in (10, 17, 300)),
    ("FFT", filtered, normal(2, 6, 320)),
    (
        "Bucketize",
        layers.Discretization([-1.0, 0.0, 0.0, 0.5, 2.0]),
        np.float32([[-3, -1, 0, 0.4, 0.5, 2, 9]]),
    ),
    ("DenseBincount", layers.CategoryEncoding(5, "count"), NUMBERS % 5),
    ("LookupTableFindV2", layers.IntegerLookup(vocabulary=[7, -4, 2**40, 3, 12]), NUMBERS),
    ("LookupTableFindV2", layers.IntegerLookup(vocabulary=[7, 3], invert=True), NUMBERS),
    ("LookupTableFindV2", layers.IntegerLookup(9, 3, 0, vocabulary=[7], output_mode="multi_hot"), NUMBERS),
]


@pytest.mark.parametrize(("operator", "function", "x"), CASES, ids=[case[0] for case in CASES])
def test_it_gives_the_kernels_result_without_the_operator(operator, function, x):
    ours, theirs, kinds = both(function, x)
    assert ours.shape == theirs.shape and snr(theirs, ours) > 110
    assert operator not in kinds


@pytest.mark.parametrize(
    "name", ["Acos", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh", "Softplus", "Tan"]
)
def test_a_function_keeps_its_precision_from_tiny_to_large(name):
    x = np.concatenate([WIDE, [200, -200] * (name == "Softplus")], dtype="float32")
    ours, theirs, kinds = both(getattr(tf.math, name.lower()), x)
    is_defined = np.isfinite(theirs)
    np.testing.assert_allclose(ours[is_defined], theirs[is_defined], rtol=2e-5)
    assert name in DECOMPOSITIONS and name not in kinds


def test_padding_and_transposing_many_axes():
    def function(x):
        x = tf.pad(x, [(0, 1), (0, 0), (2, 1), *[(0, 0)] * 3, (1, 0)], constant_values=3)
        return tf.transpose(x, [3, 0, 6, 1, 5, 4, 2])

    @tf.function(autograph=False)
    def traced(x):
        with decomposed(layers.Identity(), ()):
            return function(x)

    np.testing.assert_array_equal(traced(MANY), function(MANY))
    needed = ancestors(traced.get_concrete_function(MANY).outputs)
    assert {one.outputs[0].shape.rank for one in needed if one.type in ("PadV2", "Transpose")} == {3, 4}


def test_a_format_keeps_an_operator_that_it_has():
    ours, theirs, kinds = both(tf.math.erf, WIDE)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert "Erf" not in kinds and "Erf" in both(tf.math.erf, WIDE, native=["Erf"])[2]


def test_what_has_no_spelling_is_left_as_it_is():
    for operator, function in (
        ("ComplexAbs", lambda x: tf.abs(tf.exp(tf.complex(x, x)))),
        ("DenseBincount", lambda x: tf.math.bincount(tf.cast(x > 0, tf.int32), axis=0)),
        ("SelectV2", lambda x: tf.argmax(tf.where((x > 0) & (x < 1), 5.0, x), 1)),
        ("BiasAdd", keras.Sequential([keras.Input(IMAGES.shape[1:]), layers.Dense(2)])),
    ):
        ours, theirs, kinds = both(function, IMAGES)
        assert operator in kinds and snr(theirs, ours) > 110


@pytest.mark.parametrize("axis", [1, -2, -1])
def test_a_stack(axis):
    got, expected, kinds = both(lambda x: tf.stack([x, -x, 2 * x], axis), IMAGES)
    assert np.array_equal(got, expected) and "Pack" not in kinds


def test_a_masked_softmax_needs_no_choice():
    keep = np.tril(np.ones((9, 9), bool), -1)  # the first row sees nothing
    got, expected, kinds = both(lambda x: layers.Softmax()(tf.matmul(x, x, transpose_b=True), keep), IMAGES)
    assert np.array_equal(got, expected) and "SelectV2" not in kinds


def test_a_choice_that_drops_nan_stays():
    got, expected, kinds = both(lambda x: tf.where(x > 0, tf.math.log(x), -1e9), IMAGES)
    assert np.array_equal(got, expected) and "SelectV2" in kinds
