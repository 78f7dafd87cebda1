"""From calibration data and a recipe to the numbers that go into the file."""
