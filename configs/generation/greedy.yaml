# The likeliest token at each step.
beam: 1
