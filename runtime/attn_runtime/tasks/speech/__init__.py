"""From a recording to timed text."""
