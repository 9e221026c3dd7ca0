# The CIFAR-100 study of Random Anchor Masking at the paper's size: 200 epochs of each network.
# NOT RUN: it is validated, but it needs a GPU. CIFAR-100-C and the OOD folders are downloaded by hand.
name: anchoring-cifar100
store: ./store

models:
  - {name: resnet18-none, training: {arch: resnet18-cifar, anchoring: none}}
  - {name: resnet18-plain, training: {arch: resnet18-cifar, anchoring: plain}}
  - {name: resnet18-ram, training: {arch: resnet18-cifar, anchoring: ram}}
  - {name: wrn-none, training: {arch: wrn-40-2, anchoring: none}}
  - {name: wrn-plain, training: {arch: wrn-40-2, anchoring: plain}}
  - {name: wrn-ram, training: {arch: wrn-40-2, anchoring: ram}}

train: torchvision:cifar100/train
val: torchvision:cifar100/test
ood:
  textures: torchvision:dtd/test
  svhn: torchvision:svhn/test
  lsun-crop: data/LSUN
  lsun-resize: data/LSUN_resize
  isun: data/iSUN
  places365: data/places365
shifted:
  cifar-c:
    path: data/CIFAR-100-C
    class_names: data/cifar-100-binary/fine_label_names.txt
probes:
  flowers102: {train: torchvision:flowers102/train, test: {test: torchvision:flowers102/test}}
  food101: {train: torchvision:food101/train, test: {test: torchvision:food101/test}}
  pets: {train: torchvision:pets/trainval, test: {test: torchvision:pets/test}}
  dtd: {train: torchvision:dtd/train, test: {test: torchvision:dtd/test}}
sensitivity: true
