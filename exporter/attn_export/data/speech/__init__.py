"""Samples for a speech recogniser: from recordings, or made up."""
