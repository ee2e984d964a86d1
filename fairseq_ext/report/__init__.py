"""`fairseq-ext report`: compare training runs in an HTML page and in tables."""
