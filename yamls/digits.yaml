# Handwritten digits, learnt over growing sets of classes.
#   composer-ft run yamls/digits.yaml
# Kill it whenever you like and run the same command again: it ends on the same weights.

run_name: digits
seed: 17
save_folder: runs/${run_name}
save_interval: 100ba
save_num_checkpoints_to_keep: 2
global_train_batch_size: 32

model: {name: mlp, in_features: 64, hidden: [128], num_classes: 10, dropout: 0.1}
optimizer: {name: decoupled_adamw, lr: 5e-3}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}  # one curve over all three stages

datasets:
  up_to_3: {name: digits, classes: [0, 1, 2, 3]}
  up_to_6: {name: digits, classes: [0, 1, 2, 3, 4, 5, 6]}
  up_to_9: {name: digits}
  held_out: {name: digits, split: held_out}  # all ten classes, never trained on

eval_datasets: [held_out]  # scored at the end of each stage

stages:
  - name: four
    data: up_to_3
    duration: 10ep
  - name: seven
    data: up_to_6
    duration: 400ba
  - name: ten
    data: up_to_9
    duration: 25ep
