"""Time series, matrix and table files to cached features."""
