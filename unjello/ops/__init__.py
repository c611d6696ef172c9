"""Stateless kernels: event integration, registration, initial motion and compositing."""
