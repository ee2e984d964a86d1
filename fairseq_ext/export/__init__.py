"""`fairseq-ext export`: convert checkpoints to a self-contained model directory."""
