"""A checkpoint's JSON files: what each setting means, and which are refused. Nothing here reads weights."""
