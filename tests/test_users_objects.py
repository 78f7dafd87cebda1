"""The original runs as `predict` runs it, and is never changed or guessed at."""

import threading

import keras
import numpy as np
import pytest
from keras import layers

import attn_export
import attn_runtime
from attn_export.model.patches import replaced
from attn_runtime import AttnError
from tests import user_code
from tests.conftest import assert_refused, cli
from tests.reference import normal, snr

X = 1 + normal(24, 8, 64)


class Net(keras.Model):
    def __init__(self, forced=None):
        super().__init__()
        self.norm, self.attention = layers.BatchNormalization(momentum=0.8), layers.MultiHeadAttention(4, 16)
        self.forced, self.scores = forced, None

    def call(self, x, training=True):
        h = self.norm(x, training=self.forced or training)
        h, self.scores = self.attention(h, h, return_attention_scores=True)
        return h


def worst_sample(model, deployed, x):
    return min(map(snr, model.predict(x, verbose=0), next(iter(deployed.run(x).values())), strict=True))


def test_a_model_that_trains_by_default(deploy, format):
    model = Net()
    model(X, training=False)
    weights, scores = model.get_weights(), model.scores
    deployed = deploy(model, format=format, precision="int8", calibration=X)
    assert all(map(np.array_equal, weights, model.get_weights(), strict=True))
    assert model.scores is scores
    assert worst_sample(model, deployed, X) > 30


def test_augmentation_is_left_out(deploy, format):
    stack = [layers.RandomBrightness(0.5, (-9, 9)), layers.Reshape((8, 64)), user_code.TransformerBlock()]
    model, x = keras.Sequential([keras.Input((8, 8, 8)), *stack]), X.reshape(-1, 8, 8, 8)
    assert worst_sample(model, deploy(model, format=format), x) > 90


def test_a_predict_step_of_its_own_is_followed(deploy):
    class Doubling(Net):
        def predict_step(self, data):
            return 2 * self(data, training=False)

    model = Doubling()
    model(X, training=False)
    assert worst_sample(model, deploy(model), X) > 90


def test_what_predict_itself_would_change_is_refused_untouched(export):
    model = Net(forced=True)
    model(X)
    weights = model.get_weights()
    with pytest.raises(AttnError, match=f"layer '{model.norm.name}' .* changes its own state"):
        export(model, calibration=X)
    assert all(map(np.array_equal, weights, model.get_weights(), strict=True))


def test_a_half_built_model_is_not_given_random_weights(export):
    model = Net()
    model.norm.build(X.shape)
    with pytest.raises(AttnError, match="no weights yet"):
        export(model, calibration=X)
    assert not model.attention.weights


def test_other_threads_see_the_users_own_layer():
    layer, seen = layers.Activation("linear"), []
    with replaced([(layer, lambda x: 0 * x)]):
        thread = threading.Thread(target=lambda: seen.append(layer(X)))
        thread.start()
        thread.join()
        assert not np.any(layer(X))
    np.testing.assert_array_equal(seen[0], X)


def test_the_library_leaves_the_process_streams_alone(tmp_path, capfd):
    def samples():
        for sample in X:
            print("mine")
            yield sample

    attn_export.export(d_model=64, precision="int8", calibration=samples(), out=tmp_path / "out")
    assert capfd.readouterr().out.count("mine") == len(X)


RESIDUAL = """
from tests import user_code

class SelfAttention(user_code.SelfAttention):
    def __init__(self, num_heads, d_model, **settings):
        super().__init__(num_heads, d_model)

    def call(self, x):
        return x + super().call(x)[0]
"""


@pytest.mark.slow
def test_a_saved_class_needs_its_code_or_the_users_word(export, tmp_path, format):
    (tmp_path / "mine.py").write_text(RESIDUAL)
    exec(RESIDUAL, defined := {"__name__": "__main__"})
    model = user_code.wrapped(defined["SelfAttention"](4, 64), (8, 64))
    model.save(tmp_path / "m.keras")
    if format == "tflite":
        refusal = cli(format, "m.keras", cwd=tmp_path)
        assert_refused(
            refusal, "tflite m.keras --custom-objects FILE.py", "tflite m.keras --standard-attention"
        )
    bundle = export(tmp_path / "m.keras", format=format, custom_objects=tmp_path / "mine.py").bundle
    assert worst_sample(model, attn_runtime.load(bundle), X) > 90
    assert attn_export.check_data(bundle, X, custom_objects=tmp_path / "mine.py").passed
