# CIFAR-10 against four OOD sets. `farfield run` downloads the data through torchvision.
name: cifar10
store: ./store

models:
  - {name: resnet18, timm: resnet18.a1_in1k, input_size: 128}
  - {name: resnet50, timm: resnet50.a1_in1k, input_size: 128}
  - {name: dinov2, hf: facebook/dinov2-small, input_size: 112}

train: torchvision:cifar10/train
val: torchvision:cifar10/test
ood:
  cifar100: {path: torchvision:cifar100/test, group: near}
  svhn: {path: torchvision:svhn/test, group: far}
  mnist: {path: torchvision:mnist/test, group: far}
  textures: {path: torchvision:dtd/test, group: far}
detectors: [knn]
