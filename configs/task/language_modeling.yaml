_name: language_modeling
data: null  # such as DIR/mono.de, from `fairseq-ext prepare --target-mono`
sample_break_mode: eos  # one sentence at a time
