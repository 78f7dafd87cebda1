"""Where a bundle came from, where it goes, and how it gets there without harming what is there."""
