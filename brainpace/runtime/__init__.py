"""Devices, compiler options, the allocator and threads."""
