"""Fixes for fairseq's bugs, which docs/fairseq.md lists.

A patch is a function that `patching.wrap` puts around fairseq's, and has a test showing that
unpatched fairseq has the bug. `fairseq_ext.plugin` calls the `install` of each module.
"""
