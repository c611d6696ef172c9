"""The text header of Prophesee's `.raw` and `.dat` files."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from unjello.core.errors import UnjelloError

if TYPE_CHECKING:  # camera driver processes import this module, and core.events would load numba into them
    from unjello.core.events import Size

MAX_HEADER_BYTES = 1 << 16
MAX_SIDE_PX = 2048  # the formats' coordinates have 11 bits
_HEADER_LINE = re.compile(rb"%[\t -~\x80-\xff]*\r?\n")
_VGA, _HD = (640, 480), (1280, 720)
# Old headers name only the system or the plugin.
_SYSTEMS = {
    **dict.fromkeys((0x15, 0x17, 0x19, 0x1C, 0x1D, 0x21, 0x22, 0x23, 0x29, 0x97, 0x99, 0xA1, 0xA2), ("EVT2", _VGA)),
    **dict.fromkeys((0x1A, 0x1F, 0x27), ("EVT2", _HD)),
    **dict.fromkeys((0x1E, 0x2E, 0x30, 0x31, 0x32, 0x35, 0x3A), ("EVT3", _HD)),
    0x28: ("EVT3", _VGA),
}
_SENSORS = {"genx320": (320, 320), "imx636": _HD, "imx646": _HD, "gen4": _HD, "gen3": _VGA}
_ENCODINGS = {"2.0": "EVT2", "2.1": "EVT21", "3.0": "EVT3"}
_FIRST_LITTLE_ENDIAN_SYSTEM = 0x37


@dataclass(frozen=True)
class RawHeader:
    encoding: str  # EVT2, EVT21 or EVT3
    size: Size
    is_swapped: bool = False  # EVT21 with its 32-bit halves in the legacy order

    def to_bytes(self) -> bytes:
        width, height = self.size
        version = next(version for version, name in _ENCODINGS.items() if name == self.encoding)
        order = ";endianness=legacy" * self.is_swapped
        lines = (
            f"evt {version}",
            f"format {self.encoding}{order};height={height};width={width}",
            f"geometry {width}x{height}",
        )
        return "".join(f"% {line}\n" for line in (*lines, "end")).encode()


def find_header_length(data: bytes) -> int:
    """Old headers have no `% end`, and stop before the first line that does not start with `%`."""
    length = 0
    while line := _HEADER_LINE.match(data, length):
        length = line.end()
        if line[0][1:].strip() == b"end":
            break
    return length


def parse_header_fields(text: bytes) -> dict[str, str]:
    """Return each line's first word and the rest, in lower case."""
    pairs = (line[1:].strip().lower().partition(" ") for line in text.decode("latin-1").split("\n"))
    return {key: value.strip() for key, _, value in pairs}


def parse_header(text: bytes, name: str) -> RawHeader:
    if not text:
        raise UnjelloError(f"{name} is not a Prophesee .raw file: it has no header.")
    fields = parse_header_fields(text)
    encoding, *options = fields.get("format", "").split(";")
    fields |= {key: value for key, _, value in (option.partition("=") for option in options)}
    system = int(fields["system_id"]) if re.fullmatch(r"[0-9]{1,9}", fields.get("system_id", "")) else 0
    default_encoding, default_size = _SYSTEMS.get(system, (None, None))
    encoding = (
        encoding.upper().replace(".", "") or _ENCODINGS.get(fields.get("evt", "")) or default_encoding or "unknown"
    )
    if encoding not in _ENCODINGS.values():
        raise UnjelloError(
            f"The events of {name} are in the format {encoding[:20]!r}. Unjello reads EVT2, EVT2.1 and EVT3."
        )

    size_texts = f"{fields.get('width')}x{fields.get('height')}", fields.get("geometry", "")
    sizes = [(int(m[1]), int(m[2])) for text in size_texts if (m := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", text))]
    sensor = fields.get("sensor_name", "") + fields.get("plugin_name", "")
    size = next(iter(sizes), default_size) or next((size for key, size in _SENSORS.items() if key in sensor), None)
    if size is None:
        raise UnjelloError(f"The header of {name} gives neither the sensor's size nor a camera that Unjello knows.")
    if not 2 <= min(size) <= max(size) <= MAX_SIDE_PX:
        raise UnjelloError("{} declares a {}x{} sensor, which is out of range for its format.".format(name, *size))
    order = fields.get("endianness", "legacy" if 0 < system < _FIRST_LITTLE_ENDIAN_SYSTEM else "little")
    return RawHeader(encoding, size, encoding == "EVT21" and order == "legacy")
