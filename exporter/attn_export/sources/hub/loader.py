"""From a checkpoint's name to an `Original`."""

from attn_export.data.dataset import Data
from attn_export.model.original import Original
from attn_export.options import Options
from attn_export.sources.hub.architecture import Decoder, EncoderDecoder
from attn_export.sources.hub.modeling.decoder import language_model
from attn_export.sources.hub.modeling.encoder import one_layer, whole_encoder
from attn_export.sources.hub.registry import describe, opened
from attn_export.sources.hub.speech.model import recogniser


def open_checkpoint(name: str, options: Options, data: Data | None) -> Original:
    with opened(name) as checkpoint:
        model = describe(checkpoint, is_whole=options.layer is None)
        if isinstance(model, Decoder):
            return language_model(checkpoint, model, options)
        encoder = model.encoder if isinstance(model, EncoderDecoder) else model
        if options.layer is not None:
            return one_layer(checkpoint, encoder, options, data)
        options.require_whole_model()
        whole = recogniser(checkpoint, model, options) if isinstance(model, EncoderDecoder) else None
        return whole or whole_encoder(checkpoint, encoder, options)
