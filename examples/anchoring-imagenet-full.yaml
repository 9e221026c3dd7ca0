# The ImageNet study of Random Anchor Masking at the paper's size.
# NOT RUN: it is validated, but each network takes GPU-weeks. Train each with
#   torchrun --nproc-per-node 8 -m farfield train anchoring-imagenet-full.yaml --model NAME
name: anchoring-imagenet
store: ./store
label_space: imagenet-1k
exif_rotation: false

models:
  - {name: regnet-none, training: {arch: regnety_008_tv, anchoring: none, recipe: imagenet}}
  - {name: regnet-plain, training: {arch: regnety_008_tv, anchoring: plain, recipe: imagenet}}
  - {name: regnet-ram, training: {arch: regnety_008_tv, anchoring: ram, recipe: imagenet}}
  - {name: deit-t-none, training: {arch: deit_tiny_patch16_224, anchoring: none, recipe: imagenet}}
  - {name: deit-t-plain, training: {arch: deit_tiny_patch16_224, anchoring: plain, recipe: imagenet}}
  - {name: deit-t-ram, training: {arch: deit_tiny_patch16_224, anchoring: ram, recipe: imagenet}}
  - {name: deit-s-none, training: {arch: deit_small_patch16_224, anchoring: none, recipe: imagenet}}
  - {name: deit-s-plain, training: {arch: deit_small_patch16_224, anchoring: plain, recipe: imagenet}}
  - {name: deit-s-ram, training: {arch: deit_small_patch16_224, anchoring: ram, recipe: imagenet}}
  - {name: swin-t-none, training: {arch: swinv2_tiny_window8_256, anchoring: none, recipe: imagenet}}
  - {name: swin-t-plain, training: {arch: swinv2_tiny_window8_256, anchoring: plain, recipe: imagenet}}
  - {name: swin-t-ram, training: {arch: swinv2_tiny_window8_256, anchoring: ram, recipe: imagenet}}
  - {name: swin-s-none, training: {arch: swinv2_small_window8_256, anchoring: none, recipe: imagenet}}
  - {name: swin-s-plain, training: {arch: swinv2_small_window8_256, anchoring: plain, recipe: imagenet}}
  - {name: swin-s-ram, training: {arch: swinv2_small_window8_256, anchoring: ram, recipe: imagenet}}
  - {name: swin-b-none, training: {arch: swinv2_base_window8_256, anchoring: none, recipe: imagenet}}
  - {name: swin-b-plain, training: {arch: swinv2_base_window8_256, anchoring: plain, recipe: imagenet}}
  - {name: swin-b-ram, training: {arch: swinv2_base_window8_256, anchoring: ram, recipe: imagenet}}
  - {name: vit-b-none, training: {arch: vit_base_patch16_224, anchoring: none, recipe: imagenet}}
  - {name: vit-b-plain, training: {arch: vit_base_patch16_224, anchoring: plain, recipe: imagenet}}
  - {name: vit-b-ram, training: {arch: vit_base_patch16_224, anchoring: ram, recipe: imagenet}}
  - {name: deit-s-none-noise5, training: {arch: deit_small_patch16_224, anchoring: none, recipe: imagenet, label_noise: 0.05}}
  - {name: deit-s-ram-noise5, training: {arch: deit_small_patch16_224, anchoring: ram, recipe: imagenet, label_noise: 0.05}}
  - {name: deit-s-none-noise20, training: {arch: deit_small_patch16_224, anchoring: none, recipe: imagenet, label_noise: 0.2}}
  - {name: deit-s-ram-noise20, training: {arch: deit_small_patch16_224, anchoring: ram, recipe: imagenet, label_noise: 0.2}}
  - {name: deit-s-none-noise30, training: {arch: deit_small_patch16_224, anchoring: none, recipe: imagenet, label_noise: 0.3}}
  - {name: deit-s-ram-noise30, training: {arch: deit_small_patch16_224, anchoring: ram, recipe: imagenet, label_noise: 0.3}}

train: data/imagenet/train
val: {path: data/imagenet/LOC_val_solution.csv, root: data/imagenet/val}
ood:
  lsun-crop: data/LSUN
  lsun-resize: data/LSUN_resize
  isun: data/iSUN
  textures: data/dtd/images
  places365: data/places365
  ninco: data/NINCO/NINCO_OOD_classes
shifted:
  v2: data/imagenetv2-matched-frequency-format-val
  r: data/imagenet-r
  sketch: data/imagenet-sketch
  c: data/imagenet-c
  c-bar: data/imagenet-c-bar

probes:
  dtd: {train: torchvision:dtd/train, test: {test: torchvision:dtd/test}}
  flowers102: {train: torchvision:flowers102/train, test: {test: torchvision:flowers102/test}}
  food101: {train: torchvision:food101/train, test: {test: torchvision:food101/test}}
  pets: {train: torchvision:pets/trainval, test: {test: torchvision:pets/test}}
  aircraft: {train: torchvision:aircraft/trainval, test: {test: torchvision:aircraft/test}}
  cifar10: {train: torchvision:cifar10/train, test: {test: torchvision:cifar10/test}}
  cifar100: {train: torchvision:cifar100/train, test: {test: torchvision:cifar100/test}}
  ucf101: {train: data/ucf101/train, test: {test: data/ucf101/test}}
  cars: {train: data/cars/train, test: {test: data/cars/test}}
  caltech101: {train: data/caltech101, test: {test: {hold_out: 0.3}}}
  domainnet-real:
    train: data/domainnet/real_train.txt
    test: &domains
      real: data/domainnet/real_test.txt
      sketch: data/domainnet/sketch_test.txt
      clipart: data/domainnet/clipart_test.txt
      painting: data/domainnet/painting_test.txt
  domainnet-sketch: {train: data/domainnet/sketch_train.txt, test: *domains}
