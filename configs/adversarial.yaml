# Train a translator on, against a CNN discriminator; or pass task.discriminator=lstm.
defaults:
  - finetune
  - override task: adversarial
  - _self_

optimization:
  max_update: 900  # the discriminator's turns count too
