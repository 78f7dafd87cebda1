"""Models that start with TextVectorization. The file takes ids, and the bundle makes them from text."""
