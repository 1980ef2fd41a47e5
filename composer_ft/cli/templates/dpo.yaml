# Teach a chat model your answers, and then which of two answers you prefer.
# It needs the huggingface extra, and downloads 270 MB.
# Kill the run whenever you like and run the same command again: it ends on the same weights.

run_name: dpo
save_folder: runs/${run_name}  # or a mounted bucket, or s3://bucket/path
save_interval: 10min
save_num_checkpoints_to_keep: 1
global_train_batch_size: 2  # conversations a step, or pairs

model:
  name: hf_causal_lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_len: 256  # longer conversations are cut, and plan counts them
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # without it, all weights train: use a tenth of each lr
optimizer: {name: adamw, lr: 5e-4}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

datasets:
  talks: {name: chat, data_files: DATA/talks.jsonl}
  pairs: {name: preferences, data_files: DATA/pairs.jsonl}  # prompt, chosen and rejected
  held_out: {name: preferences, data_files: DATA/held_out_pairs.jsonl}

eval_datasets: [held_out]
eval_first: true  # score the model before it trains too

stages:
  - {name: sft, data: talks, duration: 1ep}
  - name: align
    data: pairs
    duration: 2ep
    lr: 1e-4
    loss: {name: dpo, beta: 0.1}  # against the model as this stage finds it; a higher beta stays closer to that

export:
  huggingface: runs/${run_name}-final  # with the adapters merged in
