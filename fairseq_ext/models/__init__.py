"""Architectures. Importing this package registers them with fairseq."""

import fairseq_ext.models.rnn.reconstructor
import fairseq_ext.models.transformer.model  # noqa: F401
