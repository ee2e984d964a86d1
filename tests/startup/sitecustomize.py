"""Every Python process of a test run loads this.

A full garbage collection walks the million objects of torch and fairseq. At the default settings
that is nearly half of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)
