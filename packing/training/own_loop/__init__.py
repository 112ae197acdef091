"""What `packing.Engine` is made of, for a loop that the user writes. In this folder `Engine` is the inner one.

reader             the driver's side: a call's rows, tokenized
function_columns   which of their columns an objective function gets
prompts            the prompts of `generate`, tokenized, and rollouts made of their answers
call               the rows as each rank's micro-batches, and their results back in the rows' order
saves              the driver's side of saving, loading and exporting
crew               keeping the workers going, after an OOM or a death
workers            calling a method on every worker, and the one that runs in the caller's process
worker             one rank: its engine, and the methods that the driver calls
"""
