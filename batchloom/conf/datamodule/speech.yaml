# Speech mixed with noise, from DeepFilterNet's files. The keys are the arguments of batchloom.SpeechDataModule.
defaults: [common, _self_]

_target_: batchloom.SpeechDataModule
config: ???  # the dataset.cfg
data_dir: null  # by default the config's folder

seconds: 5.0
snrs: [-5, 0, 5, 10, 20, 40]
gains: [-6, 0, 6]
augment: true
p_reverb: 0.2
distortions: null
spectra: true

sr: 48000
fft_size: 960
hop_size: 480
nb_erb: 32
min_nb_erb_freqs: 2
nb_spec: 96
norm_alpha: 0.99
