"""The Flax modules and their convolution kernels."""
