"""Stock layers and operators as steps from [batch, 12, 16] to [batch, any, any], to put around attention."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.zoo.parts import Entry, noise

LENGTH, WIDTH = 12, 16


def _folded(shape, make):
    """For a layer that takes images or volumes."""

    def step(x):
        y = make()(layers.Reshape(shape)(x))
        return layers.Reshape((-1, y.shape[-1]))(y)

    return step


def _image(make):
    return _folded((6, 4, 8), make)


def _volume(make):
    return _folded((4, 3, 4, 4), make)


def _own(function):
    return lambda x: layers.Lambda(function)(x)


def _pair(make):
    return lambda x: make()([x, layers.Dense(WIDTH)(x)])


def _sequence(kind, **settings):
    return lambda x: kind(8, return_sequences=True, **settings)(x)


def _patches(size, stride, rate, padding):
    sizes = ([1, *one, 1] for one in (size, stride, rate))
    arguments = (*sizes, padding)
    return _image(lambda: _own(lambda x: tf.image.extract_patches(x, *arguments)))


def _alternating(x):
    x = tf.reshape(x, [-1, 2, 3, 2, 4, 4])
    return tf.reshape(x[:, :, :, :1, :, :1] - x[:, :, :1, :, :1], [-1, LENGTH, WIDTH])


def _tubelets(x):
    x = tf.pad(tf.reshape(x, [-1, 2, 1, 3, 2, 2, 2, 4]), [(0, 0)] * 2 + [(1, 0)] + [(0, 0)] * 5)
    return tf.reshape(tf.transpose(x, [0, 1, 3, 5, 2, 4, 7, 6]), [-1, LENGTH, 2 * WIDTH])


class Table(layers.Layer):
    def build(self, shape):
        self.table = ops.sin(ops.reshape(ops.arange(LENGTH * WIDTH, dtype="float32"), shape[1:]))

    def call(self, x):
        return x + self.table


def _ids(x):
    """Whole numbers from 0 to 15."""
    return ops.argmax(x, -1)


_ACTIVATIONS = """celu elu exponential gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid
log_softmax mish relu6 selu silu soft_shrink softmax softplus softsign sparse_plus squareplus tanh_shrink"""

SMOOTH = {
    **{name: lambda x, name=name: layers.Activation(name)(x) for name in _ACTIVATIONS.split()},
    "prelu": lambda x: layers.PReLU("uniform", shared_axes=[1])(x),
    "capped_relu": lambda x: layers.ReLU(2, 0.1)(x),
    "softmax_over_time": lambda x: layers.Softmax(1)(x),
    "einsum_dense": lambda x: layers.EinsumDense("abc,bd->adc", (5, WIDTH), bias_axes="d")(x),
    "one_channel": lambda x: layers.Dense(1)(x),
    "causal_convolution": lambda x: layers.Conv1D(8, 3, padding="causal", dilation_rate=2)(x),
    "grouped_convolution_1d": lambda x: layers.Conv1D(8, 3, 2, "same", groups=4)(x),
    "depthwise_1d": lambda x: layers.DepthwiseConv1D(3, 2, depth_multiplier=2)(x),
    "separable_1d": lambda x: layers.SeparableConv1D(8, 3, dilation_rate=2, padding="same")(x),
    "transposed_1d": lambda x: layers.Conv1DTranspose(8, 3, 2, "same")(x),
    "max_pool_1d": lambda x: layers.MaxPool1D(3, 2, "same")(x),
    "average_pool_1d": lambda x: layers.AveragePooling1D(3, 2, "same")(x),
    "pool_over_channels": lambda x: layers.MaxPool1D(2, data_format="channels_first")(x),
    "adaptive_pool": lambda x: layers.AdaptiveAveragePooling1D(5)(x),
    "up_crop_pad": lambda x: layers.ZeroPadding1D((1, 2))(layers.Cropping1D(3)(layers.UpSampling1D()(x))),
    "permute": lambda x: layers.Permute((2, 1))(x),
    "batch_norm": lambda x: layers.BatchNormalization(moving_mean_initializer="normal")(x),
    "group_norm": lambda x: layers.GroupNormalization(4)(x),
    "norm_over_time": lambda x: layers.LayerNormalization((1, 2))(x),
    "rms_norm": lambda x: layers.RMSNormalization()(x),
    "unit_norm": lambda x: layers.UnitNormalization()(x),
    "spectral_norm": lambda x: layers.SpectralNormalization(layers.Dense(8))(x),
    "normalization": lambda x: layers.Normalization(mean=np.arange(16) / 9, variance=np.full(16, 2))(x),
    "noise": lambda x: layers.AlphaDropout(0.2)(layers.SpatialDropout1D(0.2)(layers.GaussianDropout(0.2)(x))),
    "masking": lambda x: layers.Masking()(x),
    "simple_rnn": _sequence(layers.SimpleRNN),
    "lstm": _sequence(layers.LSTM, go_backwards=True),
    "gru": _sequence(layers.GRU, reset_after=False),
    "unrolled_gru": _sequence(layers.GRU, unroll=True),
    "bidirectional": lambda x: layers.Bidirectional(layers.LSTM(8, return_sequences=True), "sum")(x),
    "convolutional_lstm": _image(lambda: layers.ConvLSTM1D(4, 2, return_sequences=True)),
    "time_distributed": _image(lambda: layers.TimeDistributed(layers.Conv1D(4, 2))),
    "luong": _pair(lambda: layers.Attention(score_mode="concat")),
    "bahdanau": _pair(layers.AdditiveAttention),
    "grouped_query": lambda x: layers.GroupQueryAttention(4, 4, 2)(x, x),
    "gated_attention": lambda x: layers.MultiHeadAttention(2, 8, use_gate=True)(x, x),
    "sliding_window": lambda x: layers.MultiHeadAttention(2, 8, sliding_window=3)(x, x),
    "two_attention_axes": _image(lambda: lambda x: layers.MultiHeadAttention(2, 4)(x, x)),
    "attention_operator": _image(lambda: lambda x: ops.dot_product_attention(x, x, x, is_causal=True)),
    "maximum": _pair(layers.Maximum),
    "average": _pair(layers.Average),
    "multiply": _pair(layers.Multiply),
    "dot": _pair(lambda: layers.Dot(2, normalize=True)),
    "grouped_convolution": _image(
        lambda: layers.Conv2D(8, 2, groups=2, dilation_rate=(2, 1), padding="same")
    ),
    "grouped_convolution_3d": _volume(lambda: layers.Conv3D(8, 2, groups=2)),
    "channels_first": _image(lambda: layers.Conv2D(8, 2, data_format="channels_first")),
    "dilated_depthwise": _image(lambda: layers.DepthwiseConv2D(2, dilation_rate=2, padding="same")),
    "transposed_2d": _image(lambda: layers.Conv2DTranspose(4, 3, 2)),
    "transposed_3d": _volume(lambda: layers.Conv3DTranspose(4, 2, 2)),
    "max_pool_3d": _volume(lambda: layers.MaxPool3D(2, padding="same")),
    "average_pool_3d": _volume(lambda: layers.AveragePooling3D(2, padding="same")),
    "up_3d": _volume(lambda: layers.UpSampling3D((1, 2, 1))),
    "up_2d": _image(layers.UpSampling2D),
    "resize_nearest": _image(lambda: layers.Resizing(4, 7, "nearest")),
    "resize_bicubic": _image(lambda: layers.Resizing(8, 5, "bicubic")),
    "resize_antialiased": _image(lambda: layers.Resizing(3, 3, antialias=True)),
    "resize_lanczos": _image(lambda: layers.Resizing(8, 3, "lanczos3")),
    "centre_crop": _image(lambda: layers.CenterCrop(4, 3)),
    "augmentation": _image(
        lambda: keras.Sequential([layers.RandomTranslation(0.1, 0.1), layers.RandomFlip()])
    ),
    "keras_patches": _image(lambda: lambda x: ops.image.extract_patches(x, 2)),
    "patches": _patches((2, 2), (2, 2), (1, 1), "VALID"),
    "overlapping_patches": _patches((3, 2), (2, 1), (1, 2), "SAME"),
    "pixel_shuffle": _image(lambda: _own(lambda x: tf.nn.depth_to_space(x, 2))),
    "class_token": _own(lambda x: tf.concat([tf.broadcast_to(x[:, :1], [tf.shape(x)[0], 2, WIDTH]), x], 1)),
    "positions": lambda x: x + layers.Embedding(LENGTH, WIDTH)(ops.arange(LENGTH)),
    "constant_table": lambda x: x + np.linspace(0, 1, LENGTH * WIDTH, dtype="float32").reshape(LENGTH, -1),
    "captured_table": lambda x: Table()(x),
    "roll_and_flip": lambda x: ops.flip(ops.roll(x, 5, 1), 2),
    "reflect": lambda x: ops.pad(x, [(0, 0), (2, 1), (0, 0)], "reflect"),
    "repeat": lambda x: ops.repeat(x, 2, 1),
    "cumulative_sum": lambda x: ops.cumsum(x, 1),
    "cumulative_product": lambda x: ops.cumprod(ops.sigmoid(x), 1),
    "triangles": lambda x: ops.tril(x) + 2 * ops.triu(x, 3),
    "band": _own(lambda x: tf.linalg.band_part(x, 2, -1)),
    "sort": lambda x: ops.sort(x),
    "median": lambda x: x - ops.median(x, 1, keepdims=True),
    "moments": lambda x: x * ops.var(x, -1, keepdims=True) + ops.logsumexp(x, 1, keepdims=True),
    "erf": lambda x: ops.erf(x),
    "logarithms": lambda x: ops.log1p(ops.abs(x)) + ops.expm1(ops.tanh(x)) + ops.log10(1 + x * x),
    "trigonometry": lambda x: ops.arctan(x) + ops.tan(ops.tanh(x)) + ops.arcsin(ops.tanh(x) / 2),
    "hyperbolic": lambda x: ops.sinh(ops.sin(x)) + ops.cosh(ops.cos(x)) + ops.arcsinh(x),
    "safe_division": lambda x: ops.divide_no_nan(x, 1 + x * x) + ops.reciprocal(2 + ops.cos(x)),
    "clean": lambda x: ops.clip(ops.nan_to_num(x), -1, 2),
    "guarded_logarithm": lambda x: ops.where(x > 0, x * ops.log(x), 0),
    "five_axes": _volume(lambda: lambda x: ops.maximum(x, x[:, :1]) * x[:, :, :1, :1] - 1),
    "eight_axes": _own(_tubelets),
    "six_axes": _own(_alternating),
    "three_way_einsum": lambda x: ops.einsum("bik,bjk,bjl->bil", x, x, x) / 20,
    "fft": lambda x: ops.concatenate(ops.fft((x, ops.flip(x, 1))), -1),
    "fft2": lambda x: ops.fft2((x, ops.zeros_like(x)))[0],
    "rfft": lambda x: ops.concatenate(ops.rfft(x, 21), -1),
    "filter_in_frequency": lambda x: ops.irfft(tuple(one * np.float32(range(9)) for one in ops.rfft(x))),
    "stft": lambda x: ops.concatenate(ops.stft(layers.Flatten()(x), 40, 24, 48), -1),
    "long_spectrum": _own(lambda x: tf.abs(tf.signal.rfft(tf.tile(x, [1, 1, 30]) ** 2, [600]))[..., :40]),
    "compiled": _own(tf.function(lambda x: tf.tanh(x) * x, jit_compile=True)),
    "condition": _own(lambda x: tf.cond(tf.shape(x)[1] > 3, lambda: x * 2, lambda: x)),
}
# A rounding error before one of these can change the result by any amount.
JUMPING = {
    "argmax": lambda x: layers.Embedding(WIDTH, 8)(_ids(x)),
    "argmin": lambda x: ops.one_hot(ops.argmin(x, 1), LENGTH),
    "take_along": lambda x: ops.take_along_axis(x, ops.argsort(x[..., :1], 1), 1),
    "rounding": lambda x: ops.round(x) + ops.floor(x) + ops.sign(x) + ops.mod(x, 2),
    "logic": lambda x: ops.where(ops.logical_xor(x > 0, x < 1), x, 0.5),
    "buckets": lambda x: layers.Embedding(4, 4)(layers.Discretization([-1.0, 0.0, 1.0])(x[..., 0])),
    "integer_lookup": lambda x: layers.Embedding(9, 4)(layers.IntegerLookup(vocabulary=[7, 3, 12])(_ids(x))),
    "hashed_unknowns": lambda x: layers.Embedding(9, 4)(
        layers.IntegerLookup(vocabulary=[7, 3], num_oov_indices=3, mask_token=0)(_ids(x))
    ),
    "counts": lambda x: x * layers.CategoryEncoding(WIDTH, "count")(_ids(x))[:, None],
    "multi_hot": lambda x: x * layers.CategoryEncoding(WIDTH, "multi_hot")(_ids(x))[:, None],
}
STEPS = SMOOTH | JUMPING


def _restored(x):
    """Back to [batch, 12, 16]."""
    x = layers.Permute((2, 1))(layers.Dense(LENGTH)(layers.Permute((2, 1))(x)))
    return layers.Dense(WIDTH)(x)


def around_attention(before=(), after=(), **call):
    x = given = keras.Input((LENGTH, WIDTH))
    for index, name in enumerate(before):
        x = STEPS[name](_restored(x) if index else x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 8)(x, x, **call)])
    for name in after:
        x = STEPS[name](_restored(x))
    return Entry(keras.Model(given, x), noise(LENGTH, WIDTH))


def side_by_side(names):
    """One output for each step, and one for attention."""
    keras.utils.set_random_seed(0)
    x = keras.Input((LENGTH, WIDTH))
    outputs = {name: STEPS[name](x) for name in names}
    narrow = layers.Dense(1)(x)
    outputs["attention"] = narrow + layers.MultiHeadAttention(2, 8)(narrow, narrow)
    return Entry(keras.Model(x, outputs), noise(LENGTH, WIDTH))
