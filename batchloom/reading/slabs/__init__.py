"""Rows in memory, laid out so that a batch is a single gather.

A *span* is a run of a field's rows that is loaded and evicted as one. A *slab* is one allocation with many spans.
"""
