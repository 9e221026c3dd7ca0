# Eight kinds of embedding on Imagenette photographs. docs/results.md has the data, and docs/papers.md the results.
name: photos
store: ./store

models:
  - {name: r18-224, timm: resnet18.a1_in1k}
  - {name: r18-224-max, timm: resnet18.a1_in1k, pool: max}
  - {name: r18-224-layer3, timm: resnet18.a1_in1k, layer: layer3}
  - {name: r18-96, timm: resnet18.a1_in1k, input_size: 96}
  - {name: r50-96, timm: resnet50.a1_in1k, input_size: 96}
  - {name: r50-96-layer3, timm: resnet50.a1_in1k, input_size: 96, layer: layer3}
  - {name: dinov2-84, hf: facebook/dinov2-small, input_size: 84}
  - {name: dinov2-84-avg, hf: facebook/dinov2-small, input_size: 84, pool: avg}

train: data/photos/imagenette-train
val: data/photos/imagenette-val
ood:
  imagenet-other: {path: data/photos/ood-near-imagenet-other, group: near}
  textures: {path: data/photos/ood-far-dtd, group: far}
  flowers: {path: data/photos/ood-far-flowers, group: far}
  scenes: {path: data/photos/ood-far-scenes, group: far}

detectors: [knn, vim]
