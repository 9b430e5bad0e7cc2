"""Nested cross-validation within one training fold."""
