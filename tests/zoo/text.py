import re
import string

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.zoo.parts import Entry, PositionalEmbedding, encoder, head, named, tokens

WORDS = """The film was a great, dull; long SHORT story and I didn't like love hate it! Café naïve
<br /> acting plot (really) never again 10/10 so-so music ending""".split()  # noqa: SIM905


def _reviews(random, rows):
    return [" ".join(random.choice(WORDS, random.integers(3, 14))) for _ in range(rows)]


def _vectorizer(**settings):
    layer = layers.TextVectorization(24, **settings)
    layer.adapt(_reviews(np.random.default_rng(0), 50))
    return layer


def reviews_from_raw_text():
    def standardize(text):
        text = tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")
        return tf.strings.regex_replace(text, f"[{re.escape(string.punctuation)}]", "")

    text = keras.Input((1,), dtype="string")
    ids = _vectorizer(standardize=standardize, output_sequence_length=16)(text)
    return Entry(keras.Model(text, head(encoder(PositionalEmbedding(16, 24)(ids)), 3)), _reviews)


def sequential_reviews_of_any_length():
    x = keras.Input((None, 64))
    stack = [_vectorizer(), layers.Embedding(24, 64, "normal", mask_zero=True)]
    stack += [keras.Model(x, layers.MultiHeadAttention(4, 16)(x, x)), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([*stack, layers.Dense(1, "sigmoid")])
    model(tf.constant(["a film"]))
    return Entry(model, _reviews, {"seq_len": [8, 16]})


def miniature_gpt():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention, self.norm = layers.MultiHeadAttention(2, 32), layers.LayerNormalization()

        def call(self, x):
            batch, length = tf.shape(x)[0], tf.shape(x)[1]
            mask = tf.range(length)[:, None] >= tf.range(length)
            repeats = tf.concat([tf.expand_dims(batch, -1), tf.constant([1, 1])], 0)
            mask = tf.tile(tf.reshape(mask, [1, length, length]), repeats)
            return self.norm(x + self.attention(x, x, attention_mask=mask))

    ids = keras.Input((12,), dtype="int32")
    logits = layers.Dense(200)(Block()(PositionalEmbedding(12)(ids)))
    return Entry(keras.Model(ids, [logits, ops.argmax(logits, -1)]), tokens(12))


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = PositionalEmbedding(16), layers.MultiHeadAttention(4, 16)
        self.norm, self.tags = layers.RMSNormalization(), layers.Dense(9, "softmax")

    def call(self, ids, training=False):
        x = self.embedding(ids)
        return self.tags(self.norm(x + self.attention(x, x, training=training)))


def subclassed_tagger():
    model = Tagger()
    model(np.ones((1, 16), "int32"))
    return Entry(model, tokens(16))


def translator_with_two_lengths():
    given = {name: keras.Input((None,), dtype="int64", name=name) for name in ("english", "spanish")}
    source, x = (layers.Embedding(200, 64, "normal", mask_zero=True)(one) for one in given.values())
    memory = layers.Add()([source, layers.MultiHeadAttention(4, 16)(source, source)])
    x = layers.Add()([x, layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)])
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 16)(x, memory)]))
    return Entry(keras.Model(given, layers.Dense(200)(x)), named(english=tokens(11), spanish=tokens(7)))


def recurrent_translator():
    given = {name: keras.Input((n,), dtype="int32", name=name) for name, n in (("source", 9), ("target", 6))}
    source, target = (layers.Embedding(200, 48, "normal", mask_zero=True)(one) for one in given.values())
    memory, state = layers.GRU(32, return_sequences=True, return_state=True)(source)
    x = layers.GRU(32, return_sequences=True)(target, initial_state=state)
    x = layers.Concatenate()([x, layers.Attention(use_scale=True)([x, memory])])
    return Entry(keras.Model(given, layers.Dense(200)(x)), named(source=tokens(9), target=tokens(6)))
