"""The window's persistent settings."""

import json
from pathlib import Path
from typing import Any

from PyQt6.QtCore import QSettings

from unjello.core.user_paths import get_data_path

_MAX_RECENT_PATHS = 10
_DIRECTORY_KEY = "folder"


class Settings:
    """Values are stored as JSON text, because QSettings would unpickle Python objects."""

    def __init__(self) -> None:
        self._store = QSettings(str(get_data_path("settings-1.ini")), QSettings.Format.IniFormat)

    def get[Value](self, key: str, default: Value) -> Value:
        """Return `default` if the stored value is missing or has another type."""
        try:
            value = json.loads(self._store.value(key, "", str))
        except ValueError, TypeError:
            return default
        return value if isinstance(value, type(default)) else default

    def put(self, key: str, value: Any) -> None:
        self._store.setValue(key, json.dumps(value))

    def get_recent_paths(self) -> list[Path]:
        return [Path(name) for name in self.get("recents", list[str]()) if Path(name).exists()]

    def add_recent_path(self, path: Path) -> None:
        paths = dict.fromkeys([path.absolute(), *self.get_recent_paths()])
        self.put("recents", [str(path) for path in paths][:_MAX_RECENT_PATHS])

    def has_output_directory(self) -> bool:
        directory = Path(self.get(_DIRECTORY_KEY, ""))
        return directory.is_absolute() and directory.is_dir()

    def get_output_directory(self) -> Path:
        """Return the directory that the user last chose for an output, or else the home directory."""
        return Path(self.get(_DIRECTORY_KEY, "")) if self.has_output_directory() else Path.home()

    def set_output_directory(self, directory: Path) -> None:
        self.put(_DIRECTORY_KEY, str(directory.absolute()))
