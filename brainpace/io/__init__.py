"""Atomic files, tables and console output."""
