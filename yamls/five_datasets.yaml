# Five datasets in a row, each with two of the ten digits.
# Every set is scored after every stage, so the lines show how each stage forgets the ones before.
#   composer-ft run yamls/five_datasets.yaml

run_name: five
save_folder: runs/${run_name}
save_num_checkpoints_to_keep: 2
global_train_batch_size: 32

model: {name: mlp, in_features: 64, num_classes: 10}
optimizer: {name: adamw, lr: 3e-3}
algorithms:
  reset_optimizer: {}  # Adam starts each stage afresh

datasets:
  d01: {name: digits, classes: [0, 1]}
  d23: {name: digits, classes: [2, 3]}
  d45: {name: digits, classes: [4, 5]}
  d67: {name: digits, classes: [6, 7]}
  d89: {name: digits, classes: [8, 9]}
  first: {name: digits, split: held_out, classes: [0, 1]}
  last: {name: digits, split: held_out, classes: [8, 9]}

eval_datasets: [first, last]

stages:
  - {name: zero-one, data: d01, duration: 5ep}
  - {name: two-three, data: d23, duration: 50ba}
  - {name: four-five, data: d45, duration: 1500sp}
  - {name: six-seven, data: d67, duration: 50ba, global_train_batch_size: 16}
  - name: eight-nine
    data: d89
    duration: 50ep  # at most
    eval_interval: 1ep
    early_stop: {monitor: MulticlassAccuracy, dataset: last, target: 0.9, patience: 10ep}
