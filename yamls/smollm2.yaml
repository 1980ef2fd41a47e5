# Take a chat model through text, conversations and preferences. It learns to say what NumPy's functions do.
#   pip install ".[huggingface,digits]" && python yamls/make_data.py
#   composer-ft run yamls/smollm2.yaml

run_name: smollm2
save_folder: runs/${run_name}
save_interval: 10min
save_num_checkpoints_to_keep: 1
global_train_batch_size: 2

model: {name: hf_causal_lm, pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, max_seq_len: 256}
optimizer:
  name: adamw
  lr: 5e-5
  param_groups: [{match: ["*.bias", "*norm*"], weight_decay: 0}]
scheduler: {name: constant_with_warmup, t_warmup: 2ba}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

datasets:
  docstrings: {name: hf, data_files: data/docstrings.jsonl}
  reference: {name: text, paths: data/reference/*.txt}
  talks: {name: chat, data_files: data/talks.jsonl, pack: true}
  pairs: {name: preferences, data_files: data/pairs.jsonl}
  held_out: {name: chat, data_files: data/talks_held_out.jsonl}
  held_out_pairs: {name: preferences, data_files: data/pairs_held_out.jsonl}

eval_datasets: [held_out, held_out_pairs]
eval_first: true

stages:
  - {name: domain, data: {docstrings: 70, reference: 30}, duration: 10ba, max_seq_len: 128}
  - {name: sft, data: talks, duration: 10ba}
  - {name: align, data: pairs, duration: 10ba, lr: 5e-6, loss: {name: dpo, beta: 0.1}}

export: {huggingface: "runs/${run_name}-final"}
