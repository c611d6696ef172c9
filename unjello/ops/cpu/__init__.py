"""Kernels in numba and OpenCV."""
