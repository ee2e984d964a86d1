"""Benchmarks of fairseq-ext against peer tools: `python -m benchmarks`.

The peers' processes import these modules too, so torch, fairseq and fairseq_ext are imported
inside the functions that need them.
"""
