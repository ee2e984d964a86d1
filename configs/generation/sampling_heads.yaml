# Five translations by head sampling. K is half of the heads unless sampling_heads_k is set.
sampling_heads: true
nbest: 5
