"""Whisper whole: its decoder, and its settings for audio and for writing."""
