"""The parts of `Translator`: model lookup, engines, and word-level results."""
