"""Decisions that hold for a whole cohort, each made from all of its rows and paths."""
