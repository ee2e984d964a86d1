# A Transformer sized by the corpus and the hardware. Each value `auto` is chosen at the start and
# printed as an override; set any of them to keep your own. See docs/auto.md.
defaults:
  - base
  - override model: auto
  - override criterion: auto
  - override optimizer: muon
  - override lr_scheduler: polynomial_decay
  - override optimization: auto
  - _self_

time_budget_minutes: null  # of training; without it the corpus decides, up to four hours

common:
  bf16: auto
task:
  subword_dropout: auto
  bidirectional_fraction: auto
  max_concatenated_pairs: auto
  max_concatenated_tokens: auto
dataset:
  validate_interval: 1000000  # epochs; validation follows `save_interval_updates` instead
checkpoint:
  best_checkpoint_metric: auto
  save_interval: 1000000
  save_interval_updates: auto
  keep_interval_updates: 1
  no_epoch_checkpoints: true
