# The fused detector on CIFAR-10, saved as JPEG. It is one of the cases that the detector was designed on.
name: fused-cifar10
store: ./store

models:
  - {name: resnet18, timm: resnet18.a1_in1k, input_size: 70, fuse: true}
  - {name: resnet50, timm: resnet50.a1_in1k, input_size: 70, fuse: true}
  - {name: dinov2-small, hf: facebook/dinov2-small, input_size: 70, fuse: true}

train: data/cifar/cifar10-train
val: data/cifar/cifar10-test
ood:
  cifar100: {path: data/cifar/ood-near-cifar100, group: near}
  tinyimagenet: {path: data/cifar/ood-near-tinyimagenet, group: near}
  mnist: {path: data/cifar/ood-far-mnist, group: far}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far}
  textures: {path: data/cifar/ood-far-dtd, group: far}
  scenes: {path: data/cifar/ood-far-scenes, group: far}
