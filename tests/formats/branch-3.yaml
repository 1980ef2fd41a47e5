run_name: pinned
save_folder: branch-3
start_from: {run: trunk, step: 4}
save_interval: 2ba
save_num_checkpoints_to_keep: 1
global_train_batch_size: 8
model: {name: mlp, in_features: 2, hidden: [], num_classes: 3}
optimizer: {name: sgd, lr: 0.1}
scheduler: linear_decay
datasets:
  inner: {name: spirals, turns: 0.5, samples: 48}
  whole: {name: spirals, samples: 48}
stages:
  - {name: mixed, data: {inner: 1, whole: 1}, duration: 3ba}
  - {name: alone, data: whole, duration: 4ba}
