"""Finds a rig's readout, clock offset and alignment from its own frames and events."""
