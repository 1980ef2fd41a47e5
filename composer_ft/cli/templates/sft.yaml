# Teach a chat model your answers. It needs the huggingface extra, and downloads 270 MB.
# Kill the run whenever you like and run the same command again: it ends on the same weights.

run_name: sft
save_folder: runs/${run_name}  # or a mounted bucket, or s3://bucket/path
save_interval: 10min
save_num_checkpoints_to_keep: 1
global_train_batch_size: 2  # samples a step; device_train_microbatch_size splits them without changing the update

model:
  name: hf_causal_lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_len: 256  # longer conversations are cut, and plan counts them
  # lora: {r: 16, target_modules: all-linear}  # train adapters only, with an lr of about 2e-4
optimizer:
  name: adamw
  lr: 1e-4  # for so few rows; about 2e-5 for thousands
  param_groups: [{match: ["*.bias", "*norm*"], weight_decay: 0}]
scheduler: {name: cosine_with_warmup, t_warmup: 0.1dur}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

datasets:  # rows of messages, of prompt and completion, or in the layout of ShareGPT or Alpaca
  talks: {name: chat, data_files: DATA/talks.jsonl}  # pack: true puts several into a sample
  held_out: {name: chat, data_files: DATA/held_out.jsonl}

eval_datasets: [held_out]
eval_first: true  # score the model before it trains too

stages:
  - {name: sft, data: talks, duration: 2ep}  # the loss falls on the assistant's turns

export:
  huggingface: runs/${run_name}-final  # for transformers.pipeline("text-generation", ...)
