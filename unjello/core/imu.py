"""Samples of an inertial measurement unit."""

import numpy as np
from numpy.typing import ArrayLike

# t is in microseconds on the event clock, acceleration in m/s^2 and angular velocity in rad/s, both in the IMU's axes.
IMU_DTYPE = np.dtype([("t", "<i8"), ("acceleration", "<f8", 3), ("angular_velocity", "<f8", 3)])
STANDARD_GRAVITY_M_S2 = 9.80665


def make_imu_samples(t_us: ArrayLike, acceleration: ArrayLike, angular_velocity: ArrayLike) -> np.ndarray:
    """Return an IMU_DTYPE array from (N,) timestamps, (N, 3) m/s^2 and (N, 3) rad/s."""
    samples = np.empty(np.size(t_us), IMU_DTYPE)
    samples["t"] = t_us
    samples["acceleration"] = np.reshape(acceleration, (-1, 3))
    samples["angular_velocity"] = np.reshape(angular_velocity, (-1, 3))
    return samples


def convert_inivation_imu(t_us: ArrayLike, acceleration_g: ArrayLike, angular_velocity_deg_s: ArrayLike) -> np.ndarray:
    """Return an IMU_DTYPE array from the units of iniVation's cameras and files."""
    acceleration = np.asarray(acceleration_g, float) * STANDARD_GRAVITY_M_S2
    return make_imu_samples(t_us, acceleration, np.radians(np.asarray(angular_velocity_deg_s, float)))
