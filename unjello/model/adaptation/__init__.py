"""Tunes a network to one scene and sensor, with no ground truth."""
