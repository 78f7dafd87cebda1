"""Make the layers of a loaded model compute what they did in the release of Keras that saved it.

Each layer becomes an instance of a subclass, under the same name, with the mixins that its release needs.
These override private methods of Keras; tests/test_keras_releases.py holds them to each release's `predict`.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
from keras import layers, ops, tree

from attn_export.model.keras_private import get_keras_mask, graph_of, set_keras_mask
from attn_export.model.original import Tensor
from attn_export.model.patches import in_this_thread, overridden, walk

Release = tuple[int, ...]  # major, minor
INSTALLED: Release = tuple(map(int, keras.__version__.split(".")[:2]))

_MERGES = (
    *(layers.Add, layers.Average, layers.Concatenate),
    *(layers.Maximum, layers.Minimum, layers.Multiply, layers.Subtract),
)
_MASKED_SCORE = -1e9


def _unmasked(x: Any) -> Any:
    if get_keras_mask(x) is None:
        return x
    return keras.KerasTensor(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else tf.identity(x)


class _Mixin(layers.Layer):
    release: Release


class _TrainingFromCaller(_Mixin):
    """`predict` overrules the `training` that a functional graph has recorded for a layer."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training") is True and any(map(keras.backend.is_keras_tensor, tree.flatten(args))):
            kwargs["training"] = False
        return super().__call__(*args, **kwargs)


class _MaskInGraph(_Mixin):
    """Before 3.16 a graph records the mask of a layer's only argument, out of attention's reach."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(map(keras.backend.is_keras_tensor, tree.flatten(args))):
            return super().__call__(*args, **kwargs)
        if self.release >= (3, 16):
            with _masks_restored(args, hidden=True):
                return super().__call__(*args, **kwargs)
        is_plain = len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) == self.input_dtype
        if is_plain and self._call_has_mask_arg and (mask := get_keras_mask(args[0])) is not None:
            kwargs["mask"] = mask
        return super().__call__(*args, **kwargs)


class _CastDropsMask(_Mixin):
    """The cast shows only while the model is being loaded, as we run it in float32."""

    casts = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        masked = (x for x in tree.flatten(args) if get_keras_mask(x) is not None)
        types = {keras.backend.standardize_dtype(x.dtype) for x in masked}
        if self.autocast and any("float" in one and one != self.input_dtype for one in types):
            self.casts = True
        if not self.casts:
            return super().__call__(*args, **kwargs)
        with _masks_restored(args, hidden=True):
            return super().__call__(*args, **kwargs)


class _MaskFromInput(_Mixin):
    """A `mask=` argument is not handed on to the next layer. Before 3.4, nor are the masks of a list."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first, hand_on = next(iter((*args, *kwargs.values()))), super()._set_mask_metadata
        mask = get_keras_mask(first) if self.release < (3, 4) else tree.map_structure(get_keras_mask, first)
        with overridden([(self, {"_set_mask_metadata": lambda x, y, given: hand_on(x, y, mask)})]):
            return super().__call__(*args, **kwargs)


class _Keras2Arguments(_Mixin):
    """Any argument may be positional, `training` needs no default, and `mask` is the first input's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parameters = inspect.signature(type(self).call).parameters  # the instance's may be shadowed
        names = [name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD][1:]
        if isinstance(self, layers.MultiHeadAttention):  # Keras 3 put three more before attention_mask
            names = [name for name in names if name not in ("query_mask", "value_mask", "key_mask")]
        if len(args) <= len(names):
            args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs
        if "training" in names and kwargs.get("training") is None:
            kwargs["training"] = False
        if "mask" in names[1:] and "mask" not in kwargs and args:
            mask = tree.map_structure(get_keras_mask, args[0])
            kwargs["mask"] = mask if any(one is not None for one in tree.flatten(mask)) else None
        return super().__call__(*args, **kwargs)


@contextmanager
def _masks_restored(inputs: Any, hidden: bool) -> Iterator[None]:
    masked = [(x, mask) for x in tree.flatten(inputs) if (mask := get_keras_mask(x)) is not None]
    for x, _ in masked if hidden else ():
        set_keras_mask(x, None)
    try:
        yield
    finally:
        for x, mask in masked:
            set_keras_mask(x, mask)


class _AttentionLeavesMasks(_Mixin):
    """Later releases take the masks off its inputs, which other layers may have yet to read."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _masks_restored((args, kwargs), hidden=self.release < (2, 10)):  # then it read none
            return super().__call__(*args, **kwargs)


class _AdditiveSoftmaxMask(_Mixin):
    """A row that is masked throughout gets equal weights, where later releases give zeros."""

    zeroes_masked = False

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            inputs += (1 - ops.cast(mask, inputs.dtype)) * _MASKED_SCORE
        return super().call(inputs)


class _FullyMaskedQueries(_Mixin):
    """A query that sees no key gets equal weights, and from 3.16 none."""

    def _apply_scores(
        self, scores: Tensor, value: Tensor, scores_mask: Any = None, training: Any = None
    ) -> Any:
        if scores_mask is None:
            return super()._apply_scores(scores, value)
        keep = scores_mask[:, None] if len(scores_mask.shape) == 2 else scores_mask
        weights = ops.softmax(ops.where(keep, scores, scores + _MASKED_SCORE))
        if self.release >= (3, 16):
            weights = ops.where(keep, weights, 0.0)
        return ops.matmul(weights, value), weights


class _MergeIgnoresMasks(_Mixin):
    """Masks leave the values alone, and a position is kept only if every mask keeps it."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        return super().call(list(map(_unmasked, inputs)))

    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        present = [one for one in mask or () if one is not None]
        if not present or not isinstance(self, layers.Concatenate):
            return reduce(ops.logical_and, present) if present else None
        everywhere = (ops.ones_like(x, "bool") for x in inputs)
        spread = [
            ones if one is None else ops.logical_and(ones, one[..., None])
            for ones, one in zip(everywhere, mask, strict=True)
        ]
        return ops.all(ops.concatenate(spread, self.axis), -1)


class _DropsMask(_Mixin):
    """Keras 3's layer hands its input's mask on, or returns that very tensor."""

    supports_masking = False

    def call(self, inputs: Any) -> Any:
        return tree.map_structure(_unmasked, super().call(inputs))


class _BuiltEagerly(_Mixin):
    """Keras 3's `build` makes a given mean a tensor, which would belong to the graph that is being traced."""

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        if not self.built:
            with tf.init_scope():
                self.build(tuple(inputs.shape))
        return super().__call__(inputs, **kwargs)


class _Truncates(_Mixin):
    """Its type was int64, to which `predict` cast its input. An eager call would not."""

    def call(self, inputs: Tensor) -> Tensor:
        return super().call(ops.cast(ops.cast(inputs, self.compute_dtype), "float32"))


class _InnerMask(_Mixin):
    """It hands on the mask that its inner layer makes; or else which steps have anything unmasked."""

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if isinstance(self.layer, layers.Embedding):
            return self.layer.compute_mask(inputs)
        if mask is None or (self.layer.supports_masking and getattr(self.layer, "return_sequences", True)):
            return mask
        return ops.any(mask, tuple(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


class _CropResizes(_Mixin):
    """Outside training, it takes the largest middle part with the target's proportions, and resizes that."""

    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        size = (self.height, self.width)
        return ops.image.resize(tf.cast(inputs, tf.float32), size, crop_to_aspect_ratio=True)

    def compute_output_spec(self, inputs: Any, **settings: Any) -> Any:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape))


class _RecurrentMask(_Mixin):
    """From 3.16, these layers read a mask and do not hand it on."""

    @property
    def supports_masking(self) -> bool:
        return self.release < (3, 16)


_EVER, _KERAS_3 = (0,), (3,)
_NEVER = (4,)
# The first release with a behaviour, the first without it, the layers that had it, and its mixin.
_BEHAVIOURS: tuple[tuple[Release, Release, Any, type], ...] = (
    (_EVER, _KERAS_3, layers.Layer, _Keras2Arguments),
    (_EVER, _KERAS_3, (layers.Identity, layers.Normalization, layers.Rescaling), _DropsMask),
    (_EVER, _KERAS_3, layers.Normalization, _BuiltEagerly),
    (_EVER, _KERAS_3, layers.TimeDistributed, _InnerMask),
    (_EVER, (3, 6), layers.RandomCrop, _CropResizes),
    (_EVER, (3, 4), _MERGES, _MergeIgnoresMasks),
    (_EVER, (3, 8), layers.MultiHeadAttention, _AttentionLeavesMasks),
    (_EVER, (3, 10), layers.Softmax, _AdditiveSoftmaxMask),
    (_KERAS_3, (3, 14), layers.Layer, _CastDropsMask),
    (_KERAS_3, (3, 12), layers.Discretization, _Truncates),
    (_KERAS_3, (3, 11), layers.Layer, _MaskFromInput),
    (_KERAS_3, (3, 16), layers.Layer, _TrainingFromCaller),
    (_KERAS_3, _NEVER, layers.Layer, _MaskInGraph),
    (_EVER, _NEVER, layers.Attention, _FullyMaskedQueries),
    (_EVER, _NEVER, (layers.RNN, layers.Bidirectional, layers.TimeDistributed), _RecurrentMask),
)


@cache
def _class_in(release: Release, kind: type) -> type:
    """Each mixin goes just before Keras's own class, so a user's subclass still overrides it."""
    found = [
        mixin
        for since, until, kinds, mixin in _BEHAVIOURS
        if since <= release < until and issubclass(kind, kinds)
    ]
    if not found:
        return kind
    names = {"__module__": kind.__module__, "release": release}
    stock = next(one for one in kind.__mro__ if one.__module__.startswith("keras."))
    outer = [mixin for mixin in found if "__call__" in vars(mixin)]
    inner = type(stock.__name__, (*(mixin for mixin in found if mixin not in outer), stock), names)
    return type(kind.__name__, (*outer, inner) if kind is stock else (*outer, kind, inner), names)


def _adapt(layer: Any, release: Release) -> None:
    is_container = graph_of(layer) is not None or isinstance(layer, keras.Sequential | layers.InputLayer)
    if not is_container and not isinstance(layer, _Mixin):
        object.__setattr__(layer, "__class__", _class_in(release, layer.__class__))


@contextmanager
def loading_as(release: Release) -> Iterator[None]:
    """A graph records masks as it is built, so each layer is adapted before its first call."""
    call = layers.Layer.__call__

    def adapted(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(layer)
        if release != INSTALLED and not isinstance(layer, _Mixin):
            for inner in [layer] if graph_of(layer) is not None else walk(layer).values():
                _adapt(inner, release)
        return call(layer, *args, **kwargs) if type(layer) is kind else layer(*args, **kwargs)

    either = in_this_thread(adapted, call)
    with patch.object(layers.Layer, "__call__", lambda *args, **kwargs: either(*args, **kwargs)):
        yield


def adapt(model: Any, release: Release) -> None:
    """The layers that loading did not call."""
    for layer in walk(model).values() if release != INSTALLED else ():
        _adapt(layer, release)
