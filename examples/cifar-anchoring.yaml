# Plain, anchored and RAM training of the small network on CIFAR-10, on a CPU.
# docs/papers.md has the data and the results.
name: cifar-anchoring
store: ./store

models:
  - {name: none-0, training: &small {arch: small, epochs: 9, schedule: cosine, warmup: 0.1, seed: 0}}
  - {name: none-1, training: {<<: *small, seed: 1}}
  - {name: none-2, training: {<<: *small, seed: 2}}
  - {name: plain-0, training: {<<: *small, anchoring: plain, seed: 0}}
  - {name: plain-1, training: {<<: *small, anchoring: plain, seed: 1}}
  - {name: plain-2, training: {<<: *small, anchoring: plain, seed: 2}}
  - {name: ram-0, training: {<<: *small, anchoring: ram, seed: 0}}
  - {name: ram-1, training: {<<: *small, anchoring: ram, seed: 1}}
  - {name: ram-2, training: {<<: *small, anchoring: ram, seed: 2}}
  - {name: none-noisy, training: {<<: *small, label_noise: 0.2}}
  - {name: ram-noisy, training: {<<: *small, anchoring: ram, label_noise: 0.2}}

train: data/cifar/cifar10-train
val: data/cifar/cifar10-test
ood:
  cifar100: {path: data/cifar/ood-near-cifar100, group: near}
  tinyimagenet: {path: data/cifar/ood-near-tinyimagenet, group: near}
  mnist: {path: data/cifar/ood-far-mnist, group: far}
  fashion-mnist: {path: data/cifar/ood-far-fashionmnist, group: far}
  textures: {path: data/cifar/ood-far-dtd, group: far}
  scenes: {path: data/cifar/ood-far-scenes, group: far}
shifted:
  derived: {corrupt: [gaussian_noise, gaussian_blur, fog, jpeg], limit_per_class: 30}

betas: [0, 1]
sensitivity: true
