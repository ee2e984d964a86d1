# Beam search in low precision that drops hopeless hypotheses early. docs/speed.md has its cost.
bf16: true
int8: true
shortlist: true
beam_margin: 1.0
