"""SciPy, which only people in video need."""

import importlib
from types import ModuleType

from common import UserError


def scipy_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"scipy.{name}")
    except ImportError:
        raise UserError("Following people in a video needs SciPy: pip install 'quartet[hmr]'.") from None
