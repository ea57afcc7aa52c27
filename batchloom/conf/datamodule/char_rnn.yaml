# One file with `train`, `val` and `test`, as torch-rnn, pytorch-rnn and `batchloom tokenize` write it.
defaults: [language_model, _self_]

val: ${.train}
test: ${.train}

seq_len: 64
batch_size: 64
offset: random
one_based: auto
preinputs: true
