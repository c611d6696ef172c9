"""Kernels in torch, for any device."""
