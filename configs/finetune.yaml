# Train a translator on, by likelihood alone: pass checkpoint.finetune_from_model=FILE.
defaults:
  - base
  - override model: pretrained
  - override lr_scheduler: polynomial_decay
  - override optimization: finetune
  - _self_

task:
  validate_start: true  # so that training on cannot leave a worse best checkpoint
