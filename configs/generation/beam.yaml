# Beam search, as fairseq does it by default.
beam: 5
