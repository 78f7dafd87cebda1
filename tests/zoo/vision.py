import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.zoo.parts import ClassToken, Entry, encoder, global_policy, head, noise, pixels


class Patches(layers.Layer):
    def call(self, images):
        patches = ops.image.extract_patches(images, size=4)
        return ops.reshape(patches, (ops.shape(images)[0], -1, patches.shape[-1]))


class PatchEncoder(layers.Layer):
    def __init__(self, count):
        super().__init__()
        self.count, self.projection, self.positions = count, layers.Dense(64), layers.Embedding(count, 64)

    def call(self, patches):
        return self.projection(patches) + self.positions(ops.expand_dims(ops.arange(self.count), 0))


def vit_with_augmentation():
    draw, scale = pixels(12, 12, 3), layers.Normalization()
    scale.adapt(draw(np.random.default_rng(0), 8))
    steps = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.02), layers.RandomZoom(0.2, 0.2)]
    augment = keras.Sequential([scale, layers.Resizing(16, 16), *steps, layers.RandomContrast(0.1)])
    image = keras.Input((12, 12, 3))
    x = layers.LayerNormalization()(encoder(PatchEncoder(16)(Patches()(augment(image)))))
    return Entry(keras.Model(image, layers.Dense(10)(layers.Dropout(0.5)(layers.Flatten()(x)))), draw)


def vit_with_tensorflow_patches():
    def cut(x):
        return tf.image.extract_patches(x, [1, 4, 4, 1], [1, 3, 3, 1], [1, 1, 1, 1], "SAME")

    image = keras.Input((12, 12, 3))
    x = layers.Reshape((16, 48))(layers.Lambda(cut)(layers.Rescaling(1 / 127.5, -1)(image)))
    x = encoder(ClassToken()(layers.Dense(64)(x)))
    return Entry(keras.Model(image, layers.Dense(10)(x[:, 0])), pixels(12, 12, 3))


def compact_convolutional_transformer():
    image = keras.Input((12, 12, 3))
    x = layers.RandomCrop(10, 10)(layers.Rescaling(1 / 255)(image))
    x = layers.MaxPool2D(3, 2, "same")(layers.ZeroPadding2D(1)(layers.Conv2D(64, 3, activation="relu")(x)))
    x = layers.LayerNormalization()(encoder(layers.Reshape((-1, 64))(x)))
    pooled = ops.matmul(ops.transpose(ops.softmax(layers.Dense(1)(x), axis=1), (0, 2, 1)), x)
    return Entry(keras.Model(image, layers.Dense(10)(ops.squeeze(pooled, -2))), pixels(12, 12, 3))


def mobile_vit():
    image = keras.Input((16, 16, 3))
    x = layers.Conv2D(32, 3, 2, "same", activation="swish")(layers.Rescaling(1 / 255)(image))
    x = layers.BatchNormalization()(layers.DepthwiseConv2D(3, 2, "same", use_bias=False)(x))
    local = layers.Conv2D(64, 3, padding="same", groups=4, activation="hard_swish")(x)
    folded = layers.Reshape((4, 4, 64))(encoder(layers.Reshape((4, 4, 64))(local), heads=2))
    x = layers.GroupNormalization(4)(layers.Concatenate()([x, folded]))
    return Entry(keras.Model(image, layers.Dense(5)(layers.GlobalAvgPool2D()(x))), pixels(16, 16, 3))


class ShiftedWindows(layers.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = layers.Dense(192), layers.Dense(64)
        self.bias = self.add_weight((49, 4), "random_normal")
        places = np.stack(np.meshgrid(range(4), range(4), indexing="ij")).reshape(2, -1)
        apart = places[:, :, None] - places[:, None] + 3
        self.index = keras.Variable(apart[0] * 7 + apart[1], dtype="int32", trainable=False)

    def call(self, x):
        x = ops.reshape(ops.roll(x, [-2, -2], [1, 2]), (-1, 2, 4, 2, 4, 64))
        windows = ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4, 5)), (-1, 16, 64))
        qkv = ops.transpose(ops.reshape(self.qkv(windows), (-1, 16, 3, 4, 16)), (2, 0, 3, 1, 4))
        bias = ops.transpose(ops.take(self.bias, self.index, axis=0), (2, 0, 1))
        weights = ops.softmax(qkv[0] @ ops.transpose(qkv[1], (0, 1, 3, 2)) / 4 + bias)
        joined = self.out(ops.reshape(ops.transpose(weights @ qkv[2], (0, 2, 1, 3)), (-1, 2, 2, 4, 4, 64)))
        x = ops.reshape(ops.transpose(joined, (0, 1, 3, 2, 4, 5)), (-1, 8, 8, 64))
        return ops.roll(x, [2, 2], [1, 2])


def swin():
    image = keras.Input((16, 16, 3))
    x = layers.Conv2D(64, 2, 2)(image)
    x = x + ShiftedWindows()(layers.LayerNormalization()(x))
    merged = ops.concatenate([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1)
    return Entry(keras.Model(image, layers.Dense(5)(layers.GlobalAvgPool2D()(merged))), noise(16, 16, 3))


def segmenter():
    image = keras.Input((16, 16, 3))
    skip = layers.SeparableConv2D(16, 3, 2, "same", activation="elu")(image)
    x = layers.Reshape((4, 4, 64))(encoder(layers.Reshape((16, 64))(layers.Conv2D(64, 2, 2)(skip))))
    x = layers.Concatenate()([layers.Conv2DTranspose(16, 3, 2, "same")(x), skip])
    scores = layers.Conv2D(3, 1)(layers.UpSampling2D(interpolation="bilinear")(x))
    return Entry(keras.Model(image, {"classes": ops.argmax(scores, -1), "scores": scores}), noise(16, 16, 3))


def video_transformer():
    video = keras.Input((4, 8, 8, 1))
    x = layers.Reshape((-1, 64))(layers.Conv3D(64, (2, 4, 4), (2, 4, 4))(video))
    return Entry(keras.Model(video, head(encoder(PatchEncoder(8)(x)))), noise(4, 8, 8, 1))


def vit_in_mixed_precision():
    def make():
        image = keras.Input((12, 12, 3))
        stem = keras.Sequential([layers.Rescaling(1 / 255), layers.Conv2D(64, 4, 4), layers.Reshape((9, 64))])
        x = layers.Dense(5)(encoder(ClassToken()(stem(image)))[:, 0])
        return keras.Model(image, layers.Activation("softmax", dtype="float32")(x))

    with global_policy("mixed_float16"):
        model = make()
    judge = make()
    judge.set_weights(model.get_weights())
    return Entry(model, pixels(12, 12, 3), judge=judge)
