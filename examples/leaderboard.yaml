# Five checkpoints and every detector on Imagenette photographs. docs/results.md has the data and the results.
name: leaderboard
store: ./store

models:
  - {name: resnet18, timm: resnet18.a1_in1k, input_size: 98, fuse: true}
  - {name: resnet50, timm: resnet50.a1_in1k, input_size: 98, fuse: true}
  - {name: dinov2-small, hf: facebook/dinov2-small, input_size: 98, fuse: true}
  - {name: microsoft-resnet50, hf: microsoft/resnet-50, input_size: 98, fuse: true}
  - {name: vit-base, hf: google/vit-base-patch16-224, input_size: 128, fuse: true}

train: data/photos/imagenette-train
val: data/photos/imagenette-val
ood:
  imagenet-other: {path: data/photos/ood-near-imagenet-other, group: near}
  textures: {path: data/photos/ood-far-dtd, group: far}
  flowers: {path: data/photos/ood-far-flowers, group: far}
  scenes: {path: data/photos/ood-far-scenes, group: far}

linear_probe: true  # for DINOv2, which has no head
detectors: [knn, vim, nnguide, react, ash, scale, fdbd, nci, neco, she]
