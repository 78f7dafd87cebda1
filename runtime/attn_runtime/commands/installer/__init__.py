"""The board's side of `attn-export deploy`. It needs only the standard library."""
