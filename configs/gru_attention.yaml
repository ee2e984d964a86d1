# Our best GRU for some tens of thousands of pairs, in under two hours on two cores.
# Prepare with --vocab-size 5000. gru_attention_cpu.yaml takes a quarter of the work.
defaults:
  - gru_attention_cpu
  - override criterion: rdrop
  - _self_

dataset:
  max_tokens: 4096
optimization:
  max_update: 3500
