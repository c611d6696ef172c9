"""Quantities that are estimated while running: the event sensor model, disparity and event-frame agreement."""
