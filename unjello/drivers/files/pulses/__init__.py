"""Timestamps for frames that have no other clock than the pulses on the event camera's trigger input."""
