# Tell code from prose, with LoRA on DistilBERT. The checkpoints hold only the adapters and the head.
#   pip install ".[huggingface,digits]" && python yamls/make_data.py
#   composer-ft run yamls/lora.yaml

run_name: lora
save_folder: runs/${run_name}
save_interval: 10ba
save_num_checkpoints_to_keep: 2
global_train_batch_size: 16

model:
  name: hf_classifier
  pretrained: distilbert/distilbert-base-uncased
  labels: [code, prose]
  max_seq_len: 48
  lora: {r: 8, lora_alpha: 16, target_modules: [q_lin, v_lin]}  # peft's LoraConfig
optimizer: {name: adamw, lr: 1e-3}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.1dur}

datasets:
  kinds: {name: hf, path: json, data_files: data/kinds.jsonl}
  held_out: {name: hf, path: json, data_files: data/kinds_held_out.jsonl}

eval_datasets: [held_out]

stages:
  - name: head
    data: kinds
    duration: 10ba
    freeze: "*lora_*"
  - name: adapters
    data: kinds
    duration: 30ba

export:
  huggingface: runs/${run_name}-final  # with the adapters merged in
