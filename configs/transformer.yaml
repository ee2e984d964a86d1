# Our best Transformer for some tens of thousands of pairs: minutes on a GPU, hours on a CPU.
# See docs/results.md, and transformer_cpu.yaml or transformer_quick.yaml for less of a wait.
defaults:
  - base
  - override model: transformer_medium
  - override criterion: rdrop_strong
  - override optimization: thorough
  - _self_
