"""Splits, cross-validation, results, metrics and statistics."""
