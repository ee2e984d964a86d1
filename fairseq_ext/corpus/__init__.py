"""Reading, cleaning, segmenting, tagging and binarising text, without torch or fairseq."""
