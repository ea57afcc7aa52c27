# The options that every DataModule takes, at their defaults. docs/options.md explains them.
_convert_: all

batch_size: 32
global_batch_size: null
eval_batch_size: null
shuffle: auto
block_size: null
seed: null
drop_last: false
overfit: 0
max_batches: null
transform: null
eval_transform: null
sample_transform: null
eval_sample_transform: null
collate_fn: null
num_workers: 0
backend: auto
num_threads: null
prefetch: null
memory_limit: 1GiB
timeout: 300
return_index: false
as_tuple: null
strict_resume: true
split_seed: 0
split_by: row
