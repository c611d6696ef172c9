import pytest
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.errors import UnjelloError
from unjello.pipeline.times_file import read_times


@pytest.fixture(scope="module")
def write_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "file"

    def write(text):
        path.write_bytes(text.encode())
        return path

    return write


@given(
    st.lists(st.integers(0, 2**52), min_size=1, max_size=5),
    st.sampled_from(["", "\ufeff", "time_us\n", "Take 3, 2026-05-01\n\nt\n", "# targets\n"]),
    st.sampled_from(["{}", " {} ", '"{}"', "{};;", "{},", "{}.0", "{} # note"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n,,\n"]),
)
def test_times_are_independent_of_text_formatting(write_text, times_us, preamble, line_format, line_ending):
    assert read_times(write_text(preamble + line_ending.join(map(line_format.format, times_us)))) == times_us


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no times"),
        ("100\nabc\n", "line 2"),
        ("1,5\n200\n", "line 1"),
        ("NaN\n200\n", "line 1"),
        ("100\n#DIV/0!\n", "line 2"),
        ("about 1000000\n2000000\n", "line 1"),
        ("100 us\n200\n", "line 1"),
        ("0,100\n1,200\n", "one time"),
        ("1.798E+15\n", "last digits"),
    ],
)
def test_ambiguous_times_raise_an_error_with_the_cause(write_text, text, cause):
    with pytest.raises(UnjelloError, match=cause):
        read_times(write_text(text))
