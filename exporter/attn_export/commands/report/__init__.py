"""report.html: one self-contained page about a bundle."""
