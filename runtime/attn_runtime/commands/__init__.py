"""What each command of `attn-runtime` does and prints."""
