"""Real distributions of lengths, for benchmarks that need no data: quantiles of the public data's SmolLM2 tokens."""

import numpy as np

_SHARES = [*np.linspace(0, 0.95, 20), 0.99, 1]
# fmt: off
_QUANTILES = {
    "chats": [97, 129, 141, 150, 158, 165, 173, 180, 188, 195, 204, 213, 222, 232, 243, 255, 269, 286, 312, 350, 425,
              570],
    "text": [55, 59, 59, 59, 768, 1111, 1456, 1726, 2045, 2380, 2864, 3407, 4063, 4726, 5401, 6370, 7539, 9151, 11310,
             15404, 25066, 126071],
}
# fmt: on
PROMPT_SHARE = {"chats": 0.42, "text": 0.0}  # of a document's tokens. They have no loss.


def draw_lengths(kind, count):
    """Draw the lengths of `count` documents. `kind` is "chats" or "text"."""
    shares = np.random.default_rng(0).random(count)
    log_lengths = np.interp(shares, _SHARES, np.log(_QUANTILES[kind]))
    return np.exp(log_lengths).round().astype(np.int64)
