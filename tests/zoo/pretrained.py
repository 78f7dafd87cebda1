"""keras-hub's layers and backbones, tiny and with random weights."""

import keras
import numpy as np
from keras import layers

from tests.zoo.parts import Entry, head, named, noise, tokens

SIZES = {"vocabulary_size": 200, "num_layers": 1, "hidden_dim": 64, "intermediate_dim": 128}


def _hub():
    import keras_hub  # takes seconds, so not while tests are being collected

    return keras_hub


def _text(length, **more):
    def draw(random, rows):
        given = named(token_ids=tokens(length), **more)(random, rows)
        return given | {"padding_mask": (given["token_ids"] > 0).astype("int32")}

    return draw


def hub_layers():
    hub, ids = _hub().layers, keras.Input((None,), dtype="int32")
    x = hub.TokenAndPositionEmbedding(200, 16, 64, mask_zero=True)(ids)
    x = hub.TransformerEncoder(128, 4)(x)
    x = hub.TransformerDecoder(128, 4)(layers.Add()([x, hub.SinePositionEncoding()(x)]))
    return Entry(keras.Model(ids, head(x)), tokens(12))


def hub_bert_classifier():
    backbone = _hub().models.BertBackbone(**SIZES, num_heads=4, max_sequence_length=16)
    model = _hub().models.BertTextClassifier(backbone, 3, preprocessor=None)
    return Entry(model, _text(12, segment_ids=lambda random, rows: np.zeros((rows, 12), "int32")))


def hub_llama():
    backbone = _hub().models.LlamaBackbone(**SIZES, num_query_heads=4, num_key_value_heads=2)
    return Entry(_hub().models.LlamaCausalLM(backbone, preprocessor=None), _text(12))


def hub_vit():
    return Entry(_hub().models.ViTBackbone((16, 16, 3), (4, 4), 1, 4, 64, 128), noise(16, 16, 3))
