# Dual learning, with a discriminator for each direction.
defaults:
  - dual
  - _self_

task:
  discriminator: cnn
optimization:
  max_update: 2700  # the discriminators' turns count too
