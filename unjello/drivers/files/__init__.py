"""Recordings on disk: one module per format, and what finds and joins a recording's parts."""
