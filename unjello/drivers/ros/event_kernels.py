"""Decoding loops for the event encodings of ROS drivers, other than EVT3.

Each returns events as pairs of int64, which is EVENT_DTYPE's layout: the timestamp, then x | y << 16 | on << 32.
"""

import numba
import numpy as np

_TIME_HIGH, _TIME_LOW, _COLUMN, _SINGLE_EVENT, _VECTOR_BASE, _VECTOR = range(6)  # libcaer_cmp's word types
_LIBCAER_WRAP_US = 1 << 31


@numba.njit(nogil=True, cache=True)
def decode_mono(words: np.ndarray, time_base_ns: int) -> np.ndarray:
    """Decode int64 words: 32 bits of nanoseconds since `time_base_ns`, 16 of x, 15 of y and the polarity."""
    output = np.empty(2 * len(words), np.int64)
    base_us, remainder_ns = divmod(time_base_ns, 1000)
    for i in range(len(words)):
        output[2 * i] = base_us + np.int64(np.uint64(remainder_ns + (words[i] & 0xFFFFFFFF)) // np.uint64(1000))
        output[2 * i + 1] = words[i] >> 32 & 0x7FFFFFFF | (words[i] >> 63 & 1) << 32
    return output


@numba.njit(nogil=True, cache=True)
def decode_libcaer(words: np.ndarray, time_base_us: int) -> np.ndarray:
    """Decode int64 words: a valid bit, the polarity, 15 bits of y, 15 of x and 31 of microseconds, which wrap."""
    output = np.empty(2 * len(words), np.int64)
    previous_us = 0
    for i in range(len(words)):
        word, elapsed_us = words[i], words[i] >> 32
        if previous_us - elapsed_us > _LIBCAER_WRAP_US // 2:  # a shorter step back is a misordered event
            time_base_us += _LIBCAER_WRAP_US
        previous_us = elapsed_us
        output[2 * i] = time_base_us + elapsed_us
        output[2 * i + 1] = word >> 17 & 0x7FFF | (word >> 2 & 0x7FFF) << 16 | (word >> 1 & 1) << 32
    return output


@numba.njit(nogil=True, cache=True)
def decode_compressed_libcaer(words: np.ndarray, time_base_us: int) -> np.ndarray:
    """Decode uint16 words with a 4-bit type. The format resembles EVT3, with vectors along columns."""
    vector_count = 0
    for i in range(len(words)):
        vector_count += words[i] >> 12 == _VECTOR
    output = np.empty(2 * (len(words) + 8 * vector_count), np.int64)
    index = 0
    high_us = low_us = x = vector_base = np.int64(0)
    for i in range(len(words)):
        word_type, value = words[i] >> 12, np.int64(words[i] & 0xFFF)
        row_and_polarity = (value & 0x7FF) << 16 | value >> 11 << 32
        # The common types are handled without branches, because their order cannot be predicted.
        x = value & 0x7FF if word_type == _COLUMN else x
        low_us = value if word_type == _TIME_LOW else low_us
        high_us = value << 12 if word_type == _TIME_HIGH else high_us
        vector_base = row_and_polarity if word_type == _VECTOR_BASE else vector_base
        time_us = time_base_us + high_us + low_us
        output[np.uint64(index)], output[np.uint64(index + 1)] = time_us, x | row_and_polarity
        index += 2 * (word_type == _SINGLE_EVENT)
        if word_type == _VECTOR:
            for bit in range(8):
                output[np.uint64(index)], output[np.uint64(index + 1)] = time_us, x | vector_base + (bit << 16)
                index += 2 * (value >> bit & 1)
            vector_base += 8 << 16
    return output[:index].copy()


@numba.njit(nogil=True, cache=True)
def decode_event_array(
    x: np.ndarray, y: np.ndarray, seconds: np.ndarray, nanoseconds: np.ndarray, polarity: np.ndarray
) -> np.ndarray:
    """Pack the strided columns of a serialized `Event[]`."""
    output = np.empty(2 * len(x), np.int64)
    for i in range(len(x)):
        output[2 * i] = np.int64(seconds[i]) * 1_000_000 + np.int64(nanoseconds[i] // np.uint32(1000))
        output[2 * i + 1] = np.int64(x[i]) | np.int64(y[i]) << 16 | np.int64(polarity[i] != 0) << 32
    return output
