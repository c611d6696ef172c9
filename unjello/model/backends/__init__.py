"""Backends: each runs the whole correction of a request on one kind of device."""
