"""How a speech model's spectrogram is made."""

from attn_runtime.bundle.signature import TensorSpec
from attn_runtime.bundle.task import Audio, Preprocessor
from attn_runtime.bundle.transcription import Speech
from attn_runtime.errors import AttnError

_NAMES = {"sample_rate": "sampling_rate", "fft_length": "n_fft", "hop": "hop_length"}  # ours, transformers'


def takes_audio(settings: Preprocessor) -> bool:
    return isinstance(settings, Speech | Audio)


def speech_of(settings: Preprocessor, spec: TensorSpec) -> Speech:
    """For an encoder alone, the feature extractor's settings, with Whisper's for those that it lacks."""
    if isinstance(settings, Speech):
        return settings
    sizes = {ours: settings.stated[theirs] for ours, theirs in _NAMES.items() if theirs in settings.stated}
    for ours, size in sizes.items():
        if not isinstance(size, int) or size < 2:
            raise AttnError(
                f"the feature extractor has {_NAMES[ours]} = {size!r}; expected a whole number from 2 up."
            )
    bins, frames = (size for size in spec.shape if isinstance(size, int))
    return Speech(settings.stated, bins=bins, frames=frames, **sizes)
