# The fused detector on a sample of CIFAR-10, saved as JPEG. docs/results.md has the data and the results.
name: fused-cifar10
store: ./store

models:
  - {name: resnet18, timm: resnet18.a1_in1k, input_size: 70, fuse: true}
  - {name: resnet50, timm: resnet50.a1_in1k, input_size: 70, fuse: true}
  - {name: dinov2-small, hf: facebook/dinov2-small, input_size: 70, fuse: true}

train: {path: data/cifar/cifar10-train, limit_per_class: 200}
val: {path: data/cifar/cifar10-test, limit_per_class: 100}
ood:
  cifar100: {path: data/cifar/ood-near-cifar100, group: near, limit_per_class: 5}
  tinyimagenet: {path: data/cifar/ood-near-tinyimagenet, group: near, limit_per_class: 3}
  mnist: {path: data/cifar/ood-far-mnist, group: far, limit_per_class: 30}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far, limit_per_class: 30}
  textures: {path: data/cifar/ood-far-dtd, group: far, limit_per_class: 30}
  scenes: {path: data/cifar/ood-far-scenes, group: far, limit_per_class: 60}
