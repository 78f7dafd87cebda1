"""A small model around every stock layer, with and without a mask. Each step runs under any release of Keras.

python -m tests.stock_layers save keras|tf_keras FOLDER [CASE ...]  writes the models and their `predict`
python -m tests.stock_layers open FOLDER ...                        prints how each opens here, as JSON
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

SHAPES = {0: (4,), 1: (6, 4), 2: (6, 8, 3), 3: (4, 6, 4, 2), 4: (3, 4, 4, 4, 2)}
NOT_COVERED = {
    "base classes": "AbstractRNNCell InputLayer Layer Wrapper",
    "code, or another framework": "DenseFeatures FlaxLayer JaxLayer Lambda TFSMLayer TorchModuleWrapper",
    "strings, for which see test_keras_text.py": "StringLookup TextVectorization",
    "Keras cannot build a model with it": "Equalization",
    "boxes, for training only": "MaxNumBoundingBoxes",
}


def one(axes, *args, **settings):
    return axes, lambda kind, layers, x, other: kind(*args, **settings)(x)


def two(*args, **settings):
    return 1, lambda kind, layers, x, other: kind(*args, **settings)([x, other])


def attention(*args, call=None, **settings):
    def apply(kind, layers, x, other):
        return kind(*args, **settings)(x, other, **call or {})

    return 1, apply


def around(inner, *args, axes=1, **settings):
    return axes, lambda kind, layers, x, other: kind(inner(layers), *args, **settings)(x)


def cell(kind, layers, x, other):
    return layers.RNN(kind(3), return_sequences=True)(x)


def ids(*args, **settings):
    return "ids", one(0, *args, **settings)[1]


def each(names, case):
    return dict.fromkeys(names.split(), case)


def by_axes(names, *args, **settings):
    """`names` have {} for 1D, 2D and 3D."""
    cases = {axes: one(axes, *args, **settings) for axes in (1, 2, 3)}
    return {name.format(f"{axes}D"): case for name in names.split() for axes, case in cases.items()}


def after_cast(kind, layers, x, other):
    return layers.Activation("relu", dtype="float64")(kind(3)(x))


def sentences(kind, layers, x, other):
    return kind(layers.Embedding(9, 4, mask_zero=True))(layers.Reshape((2, 2))(x))


def block(layers):
    keras = importlib.import_module(layers.__name__.split(".")[0])

    class Block(layers.Layer):
        """Its graph is not in the file, so the Keras that opens the file builds it."""

        def __init__(self, **settings):
            super().__init__(**settings)
            x = layers.Masking()(given := keras.Input(SHAPES[1]))
            x = layers.Add()([x, layers.MultiHeadAttention(2, 3)(x, x)])
            self.inner = keras.Model(given, layers.GlobalAveragePooling1D()(x))

        def call(self, x):
            return self.inner(x)

    return Block


def lstm(layers):
    return layers.LSTM(3, return_sequences=True)


ACTIVATIONS = """celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu linear
log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign sparse_plus
sparse_sigmoid sparsemax squareplus swish tanh tanh_shrink"""
WITH_SCORES, CAUSAL = {"return_attention_scores": True}, {"use_causal_mask": True}

# A class's name, and after a dot what is special about the case.
CASES = {
    **{f"Activation.{name}": one(1, name) for name in ACTIVATIONS.split()},
    **each("ActivityRegularization BatchNormalization ELU Flatten Identity LayerNormalization", one(1)),
    **each("LeakyReLU Masking PReLU RMSNormalization ReLU Softmax ThresholdedReLU UnitNormalization", one(1)),
    **each("AlphaDropout Dropout GaussianDropout GaussianNoise", one(1, 0.3)),
    **each("Add Average Concatenate Maximum Minimum Multiply Subtract Attention AdditiveAttention", two()),
    **each("Dense TernaryDense GRU LSTM SimpleRNN", one(1, 3)),
    **each("GRU.all LSTM.all SimpleRNN.all", one(1, 3, return_sequences=True, return_state=True)),
    **each("GRU.back LSTM.back", one(1, 3, return_sequences=True, go_backwards=True, unroll=True)),
    **each("GRUCell LSTMCell SimpleRNNCell", (1, cell)),
    **by_axes("AveragePooling{} MaxPooling{} AdaptiveAveragePooling{} AdaptiveMaxPooling{}", 2),
    **by_axes("AveragePooling{}.same MaxPooling{}.same", 3, 2, "same"),
    **by_axes("GlobalAveragePooling{} GlobalMaxPooling{} UpSampling{} ZeroPadding{}"),
    **by_axes("Cropping{}", 1),
    **by_axes("SpatialDropout{}", 0.3),
    **by_axes("Conv{} Conv{}Transpose", 3, 2),
    **by_axes("Conv{}.same Conv{}Transpose.same", 3, 3, strides=2, padding="same"),
    **{f"ConvLSTM{axes}D": one(axes + 1, 2, 2, return_sequences=True) for axes in (1, 2, 3)},
    **{f"DepthwiseConv{axes}D": one(axes, 2, depth_multiplier=2) for axes in (1, 2)},
    **each("SeparableConv1D LocallyConnected1D", one(1, 3, 2)),
    **each("SeparableConv2D LocallyConnected2D", one(2, 3, 2)),
    **each("AugMix AutoContrast CutMix MixUp Mosaic RandAugment Solarization", one(2)),
    **each("RandomColorJitter RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur", one(2)),
    **each("RandomGrayscale RandomInvert RandomPerspective RandomShear", one(2)),
    **each("RandomBrightness RandomColorDegeneration RandomContrast RandomHeight RandomHue", one(2, 0.3)),
    **each("RandomRotation RandomSaturation RandomSharpness RandomWidth RandomZoom", one(2, 0.3)),
    **each("CenterCrop RandomCrop Resizing", one(2, 4, 4)),
    **each("CenterCrop.larger RandomCrop.larger Resizing.larger", one(2, 9, 9)),
    **each("Embedding ReversibleEmbedding", ids(9, 4)),
    **each("Embedding.mask ReversibleEmbedding.mask", ids(9, 4, mask_zero=True)),
    **each("Attention.scale AdditiveAttention.scale", two(use_scale=True)),
    "Activation.softmax_of_images": one(2, "softmax"),
    "Add.half": (1, lambda kind, layers, x, other: kind()([x, layers.Conv1D(4, 1)(other)])),
    "Attention.causal": (1, lambda kind, layers, x, other: kind()([x, other], **CAUSAL, **WITH_SCORES)),
    "Attention.concat": two(score_mode="concat"),
    "Bidirectional": around(lstm),
    "Bidirectional.last": around(lambda layers: layers.GRU(3), merge_mode="sum"),
    "CategoryEncoding": ids(9, "count"),
    "Concatenate.half": (1, lambda kind, layers, x, other: kind()([x, layers.Conv1D(4, 1)(other)])),
    "Concatenate.time": two(axis=1),
    "ContrastLimitedAdaptiveHistogramEqualization": one(2, tile_grid_size=(2, 2)),
    "Conv1D.causal": one(1, 4, 2, padding="causal", dilation_rate=2, groups=2),
    "Discretization": one(1, [-1.0, 0.0, 1.0]),
    "Dot": two(axes=2, normalize=True),
    "EinsumDense": one(1, "abc,cd->abd", (None, 3), bias_axes="d"),
    "GRU.before": one(1, 3, reset_after=False),
    "GroupNormalization": one(1, 2),
    "GroupedQueryAttention": attention(2, 4, 2),
    "GroupedQueryAttention.scores": attention(2, 4, 2, call=WITH_SCORES | CAUSAL),
    "HashedCrossing": ("ids", lambda kind, layers, x, other: kind(5)((x[:, :1], other[:, :1]))),
    "Hashing": ids(5),
    "IntegerLookup": ids(vocabulary=[3, 1, 4]),
    "LayerNormalization.axes": one(2, axis=[1, 3]),
    "LayerNormalization.rms": one(1, rms_scaling=True),
    "MelSpectrogram": one(0, 4, 2, num_mel_bins=2),
    "MultiHeadAttention": attention(2, 3),
    "MultiHeadAttention.causal": attention(2, 3, call=CAUSAL),
    "MultiHeadAttention.dropout": attention(2, 3, dropout=0.1),
    "MultiHeadAttention.scores": attention(2, 3, call=WITH_SCORES),
    "MultiHeadAttention.again": (1, lambda kind, layers, x, other: [kind(2, 3)(x, x), layers.Dense(2)(x)]),
    "MultiHeadAttention.residual": (1, lambda kind, layers, x, other: x + kind(2, 3)(x, x)),
    "MultiHeadAttention.added": (1, lambda kind, layers, x, other: layers.Add()([x, kind(2, 3)(x, x)])),
    "Normalization": one(1, mean=0.1, variance=2.0),
    "Normalization.invert": one(1, mean=[1.0, 2, 3, 4], variance=[4.0, 3, 2, 1], invert=True),
    "Permute": one(1, (2, 1)),
    "Pipeline": around(lambda layers: [layers.Rescaling(2.0), layers.ReLU()]),
    "RNN": around(lambda layers: [layers.GRUCell(3), layers.LSTMCell(2)], return_sequences=True),
    "RandomPosterization": one(2, 4),
    "RandomTranslation": one(2, 0.2, 0.2),
    "ReLU.bounded": one(1, 1.5, 0.1, 0.2),
    "RepeatVector": one(0, 3),
    "Rescaling": one(1, 2.0, 0.5),
    "Reshape": one(1, (-1, 2)),
    "Resizing.crop": one(2, 4, 4, "bicubic", True),
    "Resizing.pad": one(2, 4, 4, pad_to_aspect_ratio=True),
    "Resizing.nearest": one(2, 5, 11, "nearest"),
    "STFTSpectrogram": one(1, "log", 4, 2),
    "Softmax.masked": (1, lambda kind, layers, x, other: kind()(other[..., 0], mask=x[..., 0] > 1)),
    "SpectralNormalization": around(lambda layers: layers.Dense(3)),
    "StackedRNNCells": (1, lambda kind, layers, x, other: layers.RNN(kind([layers.GRUCell(3)]))(x)),
    "TimeDistributed": around(lambda layers: layers.Dense(3)),
    "TimeDistributed.recurrent": around(lambda layers: layers.GRU(3), axes=2),
    "UpSampling2D.bilinear": one(2, interpolation="bilinear"),
    "TimeDistributed.ids": ("ids", sentences),
    "TimeDistributed.steps": around(lstm, axes=2),
    "MultiHeadAttention.inside": (1, lambda kind, layers, x, other: block(layers)()(x)),
    "Dense.cast": (1, after_cast),
    "BatchNormalization.forced": (1, lambda kind, layers, x, other: kind()(x, training=True)),
    "LSTM.given": (1, lambda kind, layers, x, other: lstm(layers)(x, mask=other[..., 0] > 0)),
    "MultiHeadAttention.axes": (2, lambda kind, layers, x, other: kind(2, 3, attention_axes=(-2,))(x, x)),
    "RMSNormalization.wide": one(1, epsilon=0.5),
}  # fmt: skip
IN_SEQUENCE = [
    "Activation.relu",
    "BatchNormalization",
    "Bidirectional",
    "Conv1D.causal",
    "Dense",
    "Dropout",
    "EinsumDense",
    "GRU.back",
    "GaussianNoise",
    "GroupNormalization",
    "Identity",
    "LSTM.back",
    "LayerNormalization",
    "MaxPooling1D",
    "Normalization",
    "PReLU",
    "RNN",
    "ReLU",
    "Rescaling",
    "SpatialDropout1D",
    "TimeDistributed",
    "UnitNormalization",
]


def stock_classes(keras):
    kinds = (kind for kind in vars(keras.layers).values() if isinstance(kind, type))
    return {kind.__name__: kind for kind in kinds if issubclass(kind, keras.layers.Layer)}


def mask_reader(keras):
    class ReadMask(keras.layers.Layer):
        """How many positions the next layer would take for real in each sample; -1 if it gets no mask."""

        def call(self, x, mask=None):
            rows = tf.shape(x)[:1]
            if mask is None:
                return tf.fill(rows, -1.0)
            return tf.reduce_sum(tf.reshape(tf.cast(mask, tf.float32), [rows[0], -1]), 1)

        def compute_output_shape(self, shape):
            return shape[:1]

    return ReadMask


def samples(axes):
    """Both inputs are padded with zeros: behind, in front, and at different places."""
    random, shape = np.random.default_rng(0), (4, *SHAPES[0 if axes == "ids" else axes])
    x, other = (
        random.integers(1, 9, (2, *shape), "int32") if axes == "ids" else random.normal(0, 2, (2, *shape))
    )
    x[1, -2:] = x[2, :1] = other[1, -1:] = other[3, :2] = 0
    dtype = "int32" if axes == "ids" else "float32"
    return [x.astype(dtype), other.astype(dtype)]


def build(keras, name, variant):
    axes, apply = CASES[name]
    inputs = [keras.Input(one.shape[1:], dtype=one.dtype.name) for one in samples(axes)]
    x, other = (keras.layers.Masking()(one) for one in inputs) if variant else inputs
    outputs = tf.nest.flatten(apply(stock_classes(keras)[name.split(".")[0]], keras.layers, x, other))
    masks = [mask_reader(keras)()(one) for one in outputs]
    model = keras.Model(inputs, [*outputs, *masks, keras.layers.Flatten()(inputs[1])])
    if variant == "+sequential":  # its file does not record masks, as a functional model's does
        (layer,) = (one for one in model.layers if getattr(one, "output", None) is outputs[0])
        stack = [keras.layers.Masking(), layer, keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input(inputs[0].shape[1:]), *stack])
    random = np.random.default_rng(1)
    for weight in model.weights:
        if "float" in str(getattr(weight, "dtype", "")):
            values = random.normal(0, 0.5, weight.shape).astype("float32")
            weight.assign(1 + np.abs(values) if "variance" in weight.name else values)
    return model


def save(library, folder, *names):
    """A case that a release cannot build or run is left out. uncovered.json names layers with none left."""
    keras = importlib.import_module(library)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or CASES:
        axes = CASES[name][0]
        if name.split(".")[0] not in stock_classes(keras):
            continue
        variants = [""] if axes in ("ids", 0) else ["", "+mask"]
        for variant in [*variants, "+sequential"] if name in IN_SEQUENCE else variants:
            stem = f"{folder}/{name}{variant}"
            try:
                model, x = build(keras, name, variant), samples(axes)
                np.savez(
                    f"{stem}.npz", *tf.nest.flatten(model.predict_on_batch(x if model.inputs[1:] else x[0]))
                )
                model.save(f"{stem}.keras")
            except Exception:
                Path(f"{stem}.keras").unlink(missing_ok=True)
    covered = {path.name.split(".")[0] for path in Path(folder).glob("*.keras")}
    covered.update(" ".join(NOT_COVERED.values()).split())
    Path(folder, "uncovered.json").write_text(json.dumps(sorted(set(stock_classes(keras)) - covered)))


def outcome(path):
    import keras

    from attn_export.model.patches import walk
    from attn_export.options import Options
    from attn_export.sources.keras import files
    from attn_export.sources.keras.contents import opened
    from attn_runtime import AttnError

    custom = {"ReadMask": mask_reader(keras), "Block": block(keras.layers)}
    try:
        with opened(path) as contents:
            model = files.load(path, contents, Options(custom_objects=custom)).model
    except AttnError as error:
        return f"refused: {error}"
    inputs = list(map(tf.constant, samples(CASES[path.stem.split("+")[0]][0])))
    # Keras's preprocessing layers take another path when they are traced, as they are for conversion.
    is_preprocessing = any("preprocessing" in type(layer).__module__ for layer in walk(model).values())
    expected = list(np.load(path.with_suffix(".npz")).values())
    for forward in (model.predict_step, tf.function(model.predict_step, autograph=False))[
        : 1 + is_preprocessing
    ]:
        try:
            outputs = tf.nest.flatten(forward((inputs if model.inputs[1:] else inputs[0],)))
        except Exception as error:
            return f"fails: {error}"
        for index, pair in enumerate(zip(expected, outputs, strict=True)):
            if pair[0].shape != pair[1].shape or not np.allclose(*pair, 1e-4, 1e-4, equal_nan=True):
                return f"differs: output {index} of {len(outputs)}"
    return "same"


def open_all(*folders):
    found = {one: {path.stem: outcome(path) for path in sorted(Path(one).glob("*.keras"))} for one in folders}
    print(json.dumps(found))


if __name__ == "__main__":
    {"save": save, "open": open_all}[sys.argv[1]](*sys.argv[2:])
