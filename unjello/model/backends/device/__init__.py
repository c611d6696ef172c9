"""The backend that runs the whole correction on a torch device. docs/gpu.md describes its data flow."""
