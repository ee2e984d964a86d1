"""From flags and Hydra configs to a validated fairseq config."""
