"""Which samples, in which order, with which random draws: pure functions of integers.

Start at `sampler.Sampler`. These words have one meaning throughout:

- A *sample* is a dataset's own number for one item, and a *row* is a stored row of a field.
- A *position* counts the samples of an epoch as they are served, over all ranks. An *order* maps positions to samples.
- A *place* numbers the samples of an epoch before they are shuffled. Without weights or patches, it is the sample.
- A *block* is a run of samples that are decoded together, and a *lane* is one of the runs of blocks that a block
  shuffle reads side by side.
- A *braid* is a few lanes that follow each other in the stream of blocks, and that one rank reads.
- A *sweep* is many neighbouring blocks that come in their stored order, since they lie in one deflated stream.
"""
