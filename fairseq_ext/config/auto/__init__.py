"""`--config-name auto`: choosing a training config from the corpus and the hardware."""
