"""An example of a user directory, which docs/plugins.md explains."""

import fairseq_ext.plugin  # noqa: F401

from . import criterion, model, search, tagger  # noqa: F401
