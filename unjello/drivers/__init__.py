"""Sources of events and frames: one file per format or camera."""
