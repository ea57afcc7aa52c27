# Click histories in SIM's shards. The keys are the arguments of batchloom.ClickHistoryDataModule.
defaults: [common, _self_]

_target_: batchloom.ClickHistoryDataModule
train: null
val: null
test: null
predict: null

shard_range: null
seq_len: 0
long_seq_split: null
search_mode: null
cross_feature: null
legacy_keys: false
