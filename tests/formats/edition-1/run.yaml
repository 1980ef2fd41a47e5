# The folder run/ holds this file's first 4 steps, and trained.json all that edition 1 trained. Never regenerate them.
run_name: pinned
save_folder: run
save_interval: 2ba
save_num_checkpoints_to_keep: 1
progress_bar: false
global_train_batch_size: 4
device_train_microbatch_size: 1
model: {name: hf_causal_lm, pretrained: model, max_seq_len: 8}
optimizer: {name: sgd, lr: 0.5}
datasets:
  prose: {name: text, paths: prose.txt}
  rows: {name: hf, path: json, data_files: rows.jsonl}
  stream: {name: hf, path: json, data_files: rows.jsonl, streaming: true}
  tokenised: {name: hf, path: json, data_files: tokenised.jsonl}
stages:
  - {name: first, data: stream, duration: 2ba}
  - {name: mixed, data: {prose: 1, rows: 1, tokenised: 1}, duration: 4ba}
  - {name: again, data: stream, duration: 2ba}
  - {name: last, data: tokenised, duration: 1ep}
