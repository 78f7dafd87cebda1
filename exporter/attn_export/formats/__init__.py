"""The two file formats. Each converts with its official tool, then fills in the planned operations."""
