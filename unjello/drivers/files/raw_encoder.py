"""Encodes events and trigger edges as EVT2 words, for a camera whose library has no file format of its own."""

import numba
import numpy as np

WRAP_US = 1 << 34


def encode_evt2(events: np.ndarray, edges: np.ndarray) -> bytes:
    """Both arrays must be in time order. The result starts with a time word, so results can be concatenated."""
    words = np.empty(2 * (len(events) + len(edges)), np.uint32)
    return words[: _encode_words(events, edges, words)].tobytes()


@numba.njit(nogil=True, cache=True)
def _encode_words(events: np.ndarray, edges: np.ndarray, words: np.ndarray) -> int:
    word_count, event_index, edge_index, time_high = 0, 0, 0, -1
    while event_index < len(events) or edge_index < len(edges):
        if event_index == len(events) or (
            edge_index < len(edges) and edges[edge_index]["t"] <= events[event_index]["t"]
        ):
            t_us, word = (
                edges[edge_index]["t"],
                0xA << 28 | (np.int64(edges[edge_index]["channel"]) & 31) << 8 | (edges[edge_index]["level"] > 0),
            )
            edge_index += 1
        else:
            t_us, word = (
                events[event_index]["t"],
                (events[event_index]["on"] > 0) << 28
                | np.int64(events[event_index]["x"]) << 11
                | events[event_index]["y"],
            )
            event_index += 1
        if t_us >> 6 != time_high:
            time_high = t_us >> 6
            words[word_count] = 0x8 << 28 | time_high & 0xFFFFFFF
            word_count += 1
        words[word_count] = word | (t_us & 63) << 22
        word_count += 1
    return word_count
