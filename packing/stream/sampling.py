"""From a source's tokenized sample to its token rates, and to an estimate of its tokens and packs."""

from typing import NamedTuple

import numpy as np

from packing.stream.pack.bundles import bundle
from packing.stream.pack.packers import lay_out
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.estimates import BIN_COUNT, BIN_EDGES, RATE_UNIT, SourceEstimate, TokenRates, sum_by_size_bin
from packing.stream.read.sample import Sample
from packing.stream.read.source import Source
from packing.stream.settings import PackSettings


class TokenizedSample(NamedTuple):
    sample: Sample
    tokenized: Tokenized  # the documents of `sample.chunks`


def estimate_source(
    source: Source, rows: TokenizedSample, whole_groups: TokenizedSample, packing: PackSettings
) -> tuple[SourceEstimate, TokenRates]:
    """Scale a sample of `rows` up to one pass over the source. How its packs fill is taken from `whole_groups`."""
    sample, tokenized = rows
    row_of_document = tokenized.opens_row.cumsum() - 1  # a row function may make several documents of one row
    tokens_per_byte = _tokens_per_byte(sample, tokenized, row_of_document)
    tokens = float(sample.bytes @ tokens_per_byte)
    sample_packs, sample_tokens = _pack_sample(*whole_groups, packing)
    examples_per_row = tokenized.segments.num_examples / max(len(tokenized.segments), 1)
    estimate = SourceEstimate(
        bytes=float(sample.bytes.sum()),
        rows=sample.rows,
        tokens=tokens,
        packs=sample_packs * tokens / max(sample_tokens, 1),
        examples_per_row=examples_per_row if source.lists_answers else 1,
    )
    # No rate may be 0, or the mixture could take any number of such rows for nothing.
    whole_rates = np.maximum(np.rint(tokens_per_byte * RATE_UNIT), 1).astype(int)
    return estimate, TokenRates(place_bytes=sample.place_bytes, per_byte=tuple(whole_rates.tolist()))


def _tokens_per_byte(sample: Sample, tokenized: Tokenized, row_of_document: np.ndarray) -> np.ndarray:
    """Return [bins]: the tokens that are packed for each byte of a row of that size."""
    row_sizes = np.concatenate([np.zeros(0, np.int64), *(chunk.sizes[chunk.kept] for chunk in sample.chunks)])
    row_tokens = np.bincount(row_of_document, weights=tokenized.kept, minlength=len(row_sizes))
    bytes_by_bin = sum_by_size_bin(row_sizes, row_sizes * sample.weights)
    tokens_by_bin = sum_by_size_bin(row_sizes, row_tokens * sample.weights)
    sampled_bins = np.flatnonzero(bytes_by_bin)
    if len(sampled_bins) == 0:
        return np.zeros(BIN_COUNT)

    # A bin with no sampled row takes the rate of the next larger one that has some, or else of the largest.
    sampled_rates = tokens_by_bin[sampled_bins] / bytes_by_bin[sampled_bins]
    nearest = np.minimum(np.searchsorted(sampled_bins, np.arange(BIN_COUNT)), len(sampled_bins) - 1)
    rates = sampled_rates[nearest]

    lost_tokens = tokenized.kept < tokenized.documents.lengths
    if lost_tokens[row_of_document == row_sizes.argmax()].any():
        # The largest sampled row was cut or dropped, so still larger rows keep no more tokens than it does.
        smallest_in_bin = np.append(1, BIN_EDGES)
        rates *= np.minimum(row_sizes.max() / smallest_in_bin, 1)
    return rates


def _pack_sample(sample: Sample, tokenized: Tokenized, packing: PackSettings) -> tuple[float, int]:
    """Pack the sample's documents, each repeated by its row's weight. Return the number of packs and their tokens."""
    if len(sample.weights) == 0:
        return 0.0, 0
    copies = np.rint(sample.weights / sample.weights.mean()).astype(int)[tokenized.opens_row.cumsum() - 1]
    lengths = np.repeat(tokenized.kept, copies)
    rooms = np.repeat(bundle(tokenized, packing).rooms, copies)
    is_prepacked = np.repeat(tokenized.prepacked, copies)  # such a row is a pack already
    layout = lay_out(rooms[~is_prepacked], packing.seq_len, packing.packer)
    packs = len(layout) + float(is_prepacked.sum())
    if not sample.whole and len(layout) > 1 and packing.packer != "none":
        # The emptiest pack is left over only because the sample ends, so it counts for as much as it is full.
        emptiest = np.add.reduceat(layout.length, layout.bounds[:-1]).min()
        packs -= 1 - emptiest / packing.seq_len
    return packs, int(lengths.sum())
