run_name: pinned
save_folder: curriculum-1
save_interval: 2ba
save_num_checkpoints_to_keep: 1
global_train_batch_size: 8
model: {name: mlp, in_features: 64, hidden: [], num_classes: 10}
optimizer: {name: sgd, lr: 0.1}
scheduler: {name: cosine_with_warmup, t_warmup: 2ba}
datasets:
  few: {name: digits, classes: [0, 1]}
  all: {name: digits}
eval_datasets: [few]
stages:
  - {name: first, data: few, duration: 3ba}
  - {name: second, data: all, duration: 32sp}
  - {name: third, data: all, duration: 2ba, optimizer: {name: adam}, scheduler: {name: linear_decay}}
