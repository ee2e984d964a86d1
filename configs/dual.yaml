# Train both directions on, with monolingual text. Beside checkpoint.finetune_from_model, pass
# task.reverse_model, task.source_lm and task.target_lm.
defaults:
  - finetune
  - override task: dual
  - _self_

optimization:
  lr: [0.003]  # there is much new text to learn
  max_update: 1200
