"""Translation experiments as fairseq plugins.

Importing this package is cheap: torch and fairseq load only when something needs them.
"""

import importlib
import sys

lazy from fairseq_ext.translator import Translator

__all__ = ["Translator"]

# Under `--user-dir`, fairseq is already loaded and expects this import to register everything.
if "fairseq" in sys.modules:
    importlib.import_module("fairseq_ext.plugin")
