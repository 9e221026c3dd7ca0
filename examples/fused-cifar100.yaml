# The fused detector on a task with 100 classes. docs/results.md has the data and the results.
name: fused-cifar100
store: ./store

models:
  - {name: resnet18, timm: resnet18.a1_in1k, input_size: 70, fuse: true}
  - {name: resnet50, timm: resnet50.a1_in1k, input_size: 70, fuse: true}
  - {name: dinov2-small, hf: facebook/dinov2-small, input_size: 70, fuse: true}

train: data/cifar-png/cifar100-png-train
val: data/cifar-png/cifar100-png-val
ood:
  cifar10: {path: data/cifar-png/cifar10-png-test, group: near}
  mnist: {path: data/cifar/ood-far-mnist, group: far}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far}
  textures: {path: data/cifar/ood-far-dtd, group: far}
  scenes: {path: data/cifar/ood-far-scenes, group: far}
