_name: adam
adam_betas: (0.9, 0.98)
