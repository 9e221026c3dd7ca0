# Eight kinds of embedding on a sample of CIFAR-10. docs/results.md has the data, and docs/papers.md the results.
name: cifar
store: ./store

models:
  - {name: r18-64, timm: resnet18.a1_in1k, input_size: 64}
  - {name: r18-64-max, timm: resnet18.a1_in1k, input_size: 64, pool: max}
  - {name: r18-64-layer3, timm: resnet18.a1_in1k, input_size: 64, layer: layer3}
  - {name: r18-96, timm: resnet18.a1_in1k, input_size: 96}
  - {name: r50-64-layer2, timm: resnet50.a1_in1k, input_size: 64, layer: layer2}
  - {name: r50-64-layer3, timm: resnet50.a1_in1k, input_size: 64, layer: layer3}
  - {name: dinov2-56, hf: facebook/dinov2-small, input_size: 56}
  - {name: dinov2-56-avg, hf: facebook/dinov2-small, input_size: 56, pool: avg}

train: {path: data/cifar/cifar10-train, limit_per_class: 420}
val: {path: data/cifar/cifar10-test, limit_per_class: 100}
ood:
  cifar100: {path: data/cifar/ood-near-cifar100, group: near, limit_per_class: 4}
  tinyimagenet: {path: data/cifar/ood-near-tinyimagenet, group: near, limit_per_class: 3}
  mnist: {path: data/cifar/ood-far-mnist, group: far, limit_per_class: 30}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far, limit_per_class: 30}
  textures: {path: data/cifar/ood-far-dtd, group: far, limit_per_class: 30}
  scenes: {path: data/cifar/ood-far-scenes, group: far, limit_per_class: 60}
