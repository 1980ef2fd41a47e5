# Fine-tune an ImageNet ResNet-18 on a folder of images, thawing it from the top down.
#   pip install ".[huggingface,digits]" && python yamls/make_data.py
#   composer-ft run yamls/vision.yaml

run_name: vision
save_folder: runs/${run_name}
save_num_checkpoints_to_keep: 2
global_train_batch_size: 32

# pretrained may also be DEFAULT, for torchvision's own weights, or a file.
model: {name: torchvision, arch: resnet18, num_classes: 10, pretrained: timm/resnet18.a1_in1k}
optimizer: {name: adamw, lr: 2e-3}
scheduler: {name: cosine_with_warmup, t_warmup: 0.1dur}
algorithms:
  ema: {half_life: 5ba, ema_start: 0.75dur}  # of the run

datasets:
  digits: {name: image_folder, path: data/digits/train, image_size: 32}
  held_out: {name: image_folder, path: data/digits/held_out, image_size: 32}

eval_datasets: [held_out]

stages:
  - name: thaw
    data: digits
    duration: 2ep
    freeze:  # when each thaws, on the stage's clock; the first pattern that matches decides
      "*.fc.*": 0dur
      "*.layer4.*": 0.25dur
      "*.layer3.*": 0.5dur
      "*": 0.75dur
  - name: polish
    data: digits
    duration: 1ep
    algorithms:
      label_smoothing: {smoothing: 0.1}

export:
  safetensors: runs/${run_name}.safetensors
  averaged: true
