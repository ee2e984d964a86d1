"""Training data from translated text: back-translation (Sennrich et al. 2016) and distillation."""
