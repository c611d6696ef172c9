"""Live cameras: one module per vendor library, each run in a child process."""
