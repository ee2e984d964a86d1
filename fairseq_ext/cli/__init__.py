"""One thin module for each `fairseq-ext` command."""
