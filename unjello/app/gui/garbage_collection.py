"""Keeps full garbage collections from stalling the window."""

import gc
import sys

_MIN_NEW_MODULE_COUNT = 100


def freeze_imported_objects() -> None:
    """Exclude the libraries' objects from collections, now and after each large import, on whichever thread.

    A full collection holds the GIL while it visits every object, which takes 0.1 s or more once torch is imported.
    """
    frozen_module_count = len(sys.modules)

    def freeze_after_import(phase: str, info: dict[str, int]) -> None:
        nonlocal frozen_module_count
        has_imported = len(sys.modules) >= frozen_module_count + _MIN_NEW_MODULE_COUNT
        if phase == "start" and info["generation"] == 2 and has_imported:
            frozen_module_count = len(sys.modules)
            gc.freeze()

    gc.freeze()
    gc.callbacks.append(freeze_after_import)
