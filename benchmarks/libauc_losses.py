"""Imports LibAUC's losses without the rest of it, which needs many more packages."""

import importlib
import importlib.util
import sys


def load(module):
    """``libauc.losses.<module>``, with no package's ``__init__`` run."""
    for package in ("libauc", "libauc.losses", "libauc.utils"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    utils = importlib.import_module("libauc.utils.utils")
    for name in ("is_distributed", "concat_all_gather"):
        setattr(sys.modules["libauc.utils"], name, getattr(utils, name))
    return importlib.import_module(f"libauc.losses.{module}")
