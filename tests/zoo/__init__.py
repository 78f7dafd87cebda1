"""Small, untrained models in the styles of the Keras tutorials. Each function returns an `Entry`."""

import inspect

import keras

from tests.zoo import audio, pretrained, series, tabular, text, vision

MODELS = {
    name: function
    for module in (vision, audio, series, text, tabular, pretrained)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}


def build(name):
    keras.utils.set_random_seed(0)
    return MODELS[name]()
