# Train a small language model from new weights. It needs the huggingface extra, and downloads only a tokenizer.
# Kill the run whenever you like and run the same command again: it ends on the same weights.

run_name: pretrain
save_folder: runs/${run_name}  # or a mounted bucket, or s3://bucket/path
save_interval: 10min
save_num_checkpoints_to_keep: 2
global_train_batch_size: 4

model:
  name: hf_causal_lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # for its architecture and its tokenizer
  from_scratch: true
  config_overrides: {num_hidden_layers: 2, hidden_size: 72, intermediate_size: 192}  # leave out for the full size
  max_seq_len: 32
optimizer:
  name: adamw
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  param_groups: [{match: ["*.bias", "*norm*"], weight_decay: 0}]
scheduler: {name: cosine_with_warmup, t_warmup: 0.1dur}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

datasets:  # tokenised once, into the cache
  prose: {name: text, paths: DATA/prose.txt}  # each file is a document
  notes: {name: hf, data_files: DATA/notes.jsonl}  # each row's text is one
  held_out: {name: text, paths: DATA/held_out.txt}
  # web: {name: tokens, paths: web/*.bin, dtype: uint16}  # tokenised already

eval_datasets: [held_out]
eval_first: true  # score the model before it trains too

stages:
  - {name: main, data: {prose: 70, notes: 30}, duration: 2k tok}  # a mixture
  - {name: longer, data: prose, duration: 4ba, max_seq_len: 64}

export:
  huggingface: runs/${run_name}-final
