_name: translation
data: null  # the directory from `fairseq-ext prepare` or fairseq-preprocess: pass task.data=DIR
eval_bleu: true
# Greedy search ranks checkpoints at a fraction of a beam's cost, and the length limit bounds the
# hypotheses of early epochs, which often lack EOS.
eval_bleu_args: '{"beam": 1, "max_len_a": 2, "max_len_b": 10}'
