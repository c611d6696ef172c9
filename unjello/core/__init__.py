"""Events, frames, shutter timing, the rig, event integration and the sensor fit."""
