# Teach distilgpt2 Python, through three corpora: a warm-up, a mixture that shifts, and an anneal.
#   pip install ".[huggingface,digits]" && python yamls/make_data.py
#   composer-ft plan yamls/distilgpt2.yaml
#   composer-ft run yamls/distilgpt2.yaml

run_name: distilgpt2
save_folder: runs/${run_name}
save_interval: 10min
save_num_checkpoints_to_keep: 2
global_train_batch_size: 4

model: {name: hf_causal_lm, pretrained: distilbert/distilgpt2, max_seq_len: 128}
optimizer: {name: decoupled_adamw, lr: 1e-4}
scheduler: {name: constant_with_warmup, t_warmup: 0.1dur}  # over the run, until a stage brings its own
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

datasets:
  reference: {name: text, paths: data/reference/*.txt}
  code: {name: hf, path: json, data_files: data/code.jsonl}
  docstrings: {name: hf, path: json, data_files: data/docstrings.jsonl}
  held_out: {name: text, paths: data/held_out.txt}

eval_datasets: [held_out]

stages:
  - name: warm
    data: docstrings
    duration: 5k tok
    freeze: ["*.wte.*"]  # the embeddings stay as they are
  - name: blend
    data: {code: [50, 10], docstrings: 20, reference: [30, 70]}  # [first, last] ramps over the stage
    duration: 30ba
  - name: anneal
    data: reference
    duration: 80sp
    scheduler: {name: linear_decay}

export:
  huggingface: runs/${run_name}-final
