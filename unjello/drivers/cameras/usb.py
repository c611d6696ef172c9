"""Diagnoses, from Linux's device files, why a connected USB camera cannot be opened."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_VENDOR_NAMES = {"152a": "iniVation", "04b4": "Prophesee", "31f7": "CenturyArks", "1409": "IDS", "2676": "Basler"}
_PRODUCT_PREFIXES = {"152a": "84", "04b4": "00f"}  # these two vendor IDs are shared with other manufacturers


@dataclass(frozen=True)
class UsbDevice:
    vendor_id: str
    product_id: str
    name: str
    node: Path

    def diagnose(self) -> str | None:
        rule = f'SUBSYSTEM=="usb", ATTRS{{idVendor}}=="{self.vendor_id}", TAG+="uaccess"'
        return diagnose_node(self.node, f"Put this in /etc/udev/rules.d/65-camera.rules and plug it in again: {rule}")


def list_usb_cameras() -> list[UsbDevice]:
    """Return the devices of event and industrial camera vendors; none on systems without sysfs."""
    devices = []
    for directory in sorted(ROOT.glob("sys/bus/usb/devices/*")):
        with contextlib.suppress(OSError):  # an interface and not a device, or just unplugged
            vendor_id, product_id, bus, number = (
                (directory / name).read_text().strip() for name in ("idVendor", "idProduct", "busnum", "devnum")
            )
            if vendor_id in _VENDOR_NAMES and product_id.startswith(_PRODUCT_PREFIXES.get(vendor_id, "")):
                name = f"{_VENDOR_NAMES[vendor_id]} camera {vendor_id}:{product_id}"
                node = ROOT / f"dev/bus/usb/{int(bus):03d}/{int(number):03d}"
                devices.append(UsbDevice(vendor_id, product_id, name, node))
    return devices


def diagnose_node(node: Path, permission_remedy: str) -> str | None:
    """Return why the device file `node` cannot be used, or None."""
    if not os.access(node, os.R_OK | os.W_OK):
        return f"You have no permission to use {node}. {permission_remedy}"
    for process in ROOT.glob("proc/[0-9]*"):
        with contextlib.suppress(OSError):  # another user's, or just ended
            if any(link.readlink() == node for link in (process / "fd").iterdir() if link.is_symlink()):
                return f"It is busy: {(process / 'comm').read_text().strip()} (process {process.name}) has it open."
    return None
