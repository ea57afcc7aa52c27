# A causal language model of Hugging Face transformers. It needs datamodule.batch_format=hf.
_target_: batchloom.models.causal_lm.CausalLM.for_data
_partial_: true
_convert_: all

name: distilbert/distilgpt2  # on the Hugging Face Hub, or a folder
pretrained: true
lr: 5.0e-5
weight_decay: 0.0
export: ${hydra:runtime.output_dir}/model
