"""`fairseq-ext import`: convert a published model to a model directory."""
