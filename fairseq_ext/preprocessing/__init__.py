"""From raw corpora to a data directory. `pipeline.prepare_directory` runs the steps in order."""
