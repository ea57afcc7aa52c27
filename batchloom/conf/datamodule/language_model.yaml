# Token files: HDF5, NPZ, NPY, Parquet, Arrow, .bin or text. docs/reference/language-models.md explains the options.
defaults: [common, _self_]

_target_: batchloom.LanguageModelDataModule

train: null
val: null
test: null
predict: null

seq_len: 128
field: null
dtype: null
vocab_size: null
offset: 0
one_based: false
mask: null
preinputs: false
continuous: false
batch_format: shifted
eos_token_id: null
examples: null
overlong: error
pad_token_id: 0
cu_seqlens: false
