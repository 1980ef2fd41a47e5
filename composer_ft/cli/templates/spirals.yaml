# A small classifier learns to tell three spiral arms apart, from the centre outwards.
# Kill the run whenever you like and run the same command again: it ends on the same weights.

run_name: spirals
seed: 17
save_folder: runs/${run_name}  # or a mounted bucket, or s3://bucket/path
save_interval: 100ba           # or 1ep, 10min, auto
save_num_checkpoints_to_keep: 2
global_train_batch_size: 64

# A name with a dot is your own code, beside this file: {name: my_module.build_model, width: 256}
model: {name: mlp, in_features: 2, hidden: [64, 64], num_classes: 3, dropout: 0.05}
optimizer: {name: adamw, lr: 1e-2}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}  # one curve over all stages

datasets:  # generated here; hf, text, image_folder and streaming read your files
  inner: {name: spirals, turns: 0.5}
  middle: {name: spirals, turns: 1.0}
  whole: {name: spirals, turns: 1.5}
  held_out: {name: spirals, turns: 1.5, seed: 1}

eval_datasets: [held_out]  # scored at the end of each stage

stages:
  - name: easy
    data: inner
    duration: 5ep    # epochs; or batches (ba), samples (sp), tokens (tok)
  - name: harder
    data: {inner: 20, middle: 80}  # a mixture
    duration: 200ba
  - name: hardest
    data: whole
    duration: 30ep
