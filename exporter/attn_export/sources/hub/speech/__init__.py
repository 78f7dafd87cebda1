"""Whisper as a recogniser: its two halves joined, and its settings for audio and for decoding."""
