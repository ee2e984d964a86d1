# Five samples from the likeliest tokens that hold 90% of the probability.
sampling: true
sampling_topp: 0.9
nbest: 5
