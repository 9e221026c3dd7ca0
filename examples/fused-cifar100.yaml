# The fused detector on a task with 100 classes. docs/results.md has the data and the results.
name: fused-cifar100
store: ./store

models:
  - {name: resnet18, timm: resnet18.a1_in1k, input_size: 70, fuse: true}
  - {name: resnet50, timm: resnet50.a1_in1k, input_size: 70, fuse: true}
  - {name: dinov2-small, hf: facebook/dinov2-small, input_size: 70, fuse: true}

train: {path: data/cifar-png/cifar100-png-train, limit_per_class: 50}
val: {path: data/cifar-png/cifar100-png-val, limit_per_class: 10}
ood:
  cifar10: {path: data/cifar-png/cifar10-png-test, group: near, limit_per_class: 80}
  mnist: {path: data/cifar/ood-far-mnist, group: far, limit_per_class: 30}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far, limit_per_class: 30}
  textures: {path: data/cifar/ood-far-dtd, group: far, limit_per_class: 30}
  scenes: {path: data/cifar/ood-far-scenes, group: far, limit_per_class: 60}
