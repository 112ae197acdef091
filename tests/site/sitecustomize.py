"""Every Python process that the tests start imports this first.

Most of them live for seconds, and would spend a tenth of that on full garbage collections of torch's modules.
"""

import gc

gc.set_threshold(700, 10, 1000)
