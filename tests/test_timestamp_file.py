import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.errors import UnjelloError
from unjello.core.timestamps import smooth_timestamps
from unjello.drivers.files.timestamp_file import read_frame_times, read_imu_file

UNITS = {"s": "{:d}.{:06d}", "ms": "{:d}{:06d}e-3", "us": "{:d}{:06d}", "ns": "{:d}{:06d}000"}


@pytest.fixture(scope="module")
def write_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "stamps.csv"

    def write(text):
        path.write_bytes(text.encode())
        return path

    return write


@given(
    st.sampled_from([1_000_000, 1_798_000_000_123_456]),
    st.integers(2000, 400_000),
    st.sampled_from(list(UNITS)),
    st.sampled_from([",", ", ", ";", "\t", " ", "|"]),
    st.sampled_from(["", "\ufeff", "Take 3\n\n", "# made by capture.py\n"]),
    st.sampled_from([None, "time", "Timestamp_{}", "# t[{}]"]),
    st.sampled_from([None, "index", "file"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_timestamps_are_independent_of_text_formatting(
    write_text, first_us, period_us, unit, separator, preamble, name, first_column, line_ending
):
    timestamps_us = [first_us + n * period_us for n in range(6)]
    times = [UNITS[unit].format(*divmod(timestamp_us, 10**6)) for timestamp_us in timestamps_us]
    times = [time.replace(".", ",") for time in times] if separator == ";" and first_column else times
    lines = [
        separator.join([f"{n:04d}.png" if first_column == "file" else str(n)] * bool(first_column) + [time])
        for n, time in enumerate(times)
    ]
    if name:
        lines.insert(
            0,
            name[:2] * name.startswith("#")
            + separator.join([first_column] * bool(first_column) + [name.lstrip("# ").format(unit)]),
        )
    assert (
        read_frame_times(write_text(preamble + line_ending.join(lines) + line_ending)).starts_us.tolist()
        == timestamps_us
    )


@pytest.mark.parametrize(
    "text",
    [
        "frame_index,exposure_start_us,exposure_end_us\n0,1000,1500\n1,21000,21500\n2,41000,41500\n",
        "END_MS;START_MS\n1,5;1\n21,5;21\n41,5;41\n",
        "SensorTimestampNs ExposureTimeUs\n1000000 500\n21000000 500\n41000000 500\n",
        "SensorTimestamp,ExposureTime\n1000000,500\n21000000,500\n41000000,500\n",
        "time,exposure\n0.001,500\n0.021,500\n0.041,500\n",
        "time_us,exposure\n1000,0.5\n21000,0.5\n41000,0.5\n",
        "start,end\n1000,0.0015\n21000,0.0215\n41000,0.0415\n",
        "frame,time,exposure\n2,41000,500\n0,1000,500\n1,21000,500\n",
        "b.png 21000 21500\nc.png 1000 1500\na.png 41000 41500\n",
        "frame,start,end\n,us,us\n0,1000,1500\n1,21000,21500\n2,41000,41500\n",
        "1000,1500\n21000,21500\n41000,41500\n6100",
    ],
)
def test_exposure_is_found_in_any_column(write_text, text):
    frame_times = read_frame_times(write_text(text))
    assert (frame_times.starts_us.tolist(), frame_times.exposures_us.tolist()) == ([1000, 21_000, 41_000], [500] * 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no column"),
        ("a\nb\n", "no column"),
        ("0\n1\n2\n", "increasing timestamps"),
        ("time\n1000\n#REF!\n3000\n4000\n5000\n", "line 3"),
        ("time\nNaN\n2000\n3000\n4000\n", "line 2"),
        ("time\n1.79E+15\n1.79E+15\n1.79E+15\n1.80E+15\n", "last digits"),
    ],
)
def test_ambiguous_table_raises_an_error_with_the_cause(write_text, text, cause):
    with pytest.raises(UnjelloError, match=cause):
        read_frame_times(write_text(text))


@given(st.text("0123456789.,;e-# \t\nts_u", max_size=80))
def test_arbitrary_text_gives_timestamps_or_an_error(write_text, text):
    with contextlib.suppress(UnjelloError):
        frame_times = read_frame_times(write_text(text))
        assert len(frame_times.starts_us) == len(frame_times.exposures_us) > 0


@given(st.integers(0, 2**32), st.integers(0, 5000))
def test_smooth_timestamps_removes_jitter_and_keeps_gaps(seed, jitter_us):
    rng = np.random.default_rng(seed)
    true_us = np.delete(10**15 + 33_367 * np.arange(200), [70, 140, 141])
    errors_us = smooth_timestamps(true_us + rng.normal(0, jitter_us, len(true_us)).astype(int)) - true_us
    assert np.sqrt(np.mean(errors_us**2)) <= 0.35 * jitter_us + 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n,time\n0,\n1,21000\n2,41000\n3,61000\n", "line 2"),
        ("0,about 1000\n1,21000\n2,41000\n", "line 1"),
        ('n,time\n0,"1,001,000"\n1,"1,021,000"\n2,"1,041,000"\n', "thousands"),
        ("time\n1 001 000\n1 021 000\n1 041 000\n", "thousands"),
    ],
)
def test_invalid_first_row_and_grouped_digits_are_refused(write_text, text, cause):
    with pytest.raises(UnjelloError, match=cause):
        read_frame_times(write_text(text))


@pytest.mark.parametrize(
    "text",
    [
        "0.002 1 2 3 4 5 6\n",
        "wz,wy,wx,az,ay,ax,t_us\n6,5,4,3,2,1,2000\n",
        "#timestamp [ns],w_RS_S_x [rad s^-1],w_RS_S_y,w_RS_S_z,a_RS_S_x [m s^-2],a_RS_S_y,a_RS_S_z\n2e6,4,5,6,1,2,3\n",
    ],
)
def test_imu_columns_are_ordered_by_their_names(write_text, text):
    ((t_us, acceleration, angular_velocity),) = read_imu_file(write_text(text), "s")
    assert (t_us, *acceleration, *angular_velocity) == (2000, 1, 2, 3, 4, 5, 6)
