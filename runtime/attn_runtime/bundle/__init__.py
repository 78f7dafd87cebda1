"""A bundle on disk: its folder, its manifest and its recorded samples."""
