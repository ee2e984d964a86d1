# Train a translator on, for the sentence BLEU of its samples.
defaults:
  - finetune
  - override task: policy_gradient
  - _self_
