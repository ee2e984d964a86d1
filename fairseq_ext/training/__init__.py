"""Training: the entry point, the trainer, checkpointing and resuming."""
