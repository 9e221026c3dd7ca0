# The fused detector on a network that was trained on the ID task. docs/results.md has the data and the results.
# The checkpoint is Yerlan Idelbayev's ResNet-20, from akamaster/pytorch_resnet_cifar10, saved as safetensors.
name: fused-resnet20
store: ./store

models:
  - name: resnet20
    factory: resnet20:build
    checkpoint: data/cifar-png/resnet20-cifar10.safetensors
    head_classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
    fuse: layer3.0  # the 7th of 9 blocks

train: data/cifar-png/cifar10-png-train
val: data/cifar-png/cifar10-png-test
ood:
  cifar100: {path: data/cifar-png/ood-near-cifar100-png, group: near}
  mnist: {path: data/cifar/ood-far-mnist, group: far}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far}
  textures: {path: data/cifar/ood-far-dtd, group: far}
  scenes: {path: data/cifar/ood-far-scenes, group: far}
