# Linear probes across the domains of PACS. It uses six classes, with 30 or 40 images of each in a domain.
name: pacs-probes
store: ./store

models:
  - {name: r18-96, timm: resnet18.a1_in1k, input_size: 96}
  - {name: dinov2-84, hf: facebook/dinov2-small, input_size: 84}

train: data/photos/imagenette-train
val: data/photos/imagenette-val
betas: [0, 1]

probes:
  photo:
    train: data/domains/pacs-photo
    test:
      photo: {hold_out: 0.25}
      art: data/domains/pacs-art_painting
      cartoon: data/domains/pacs-cartoon
      sketch: data/domains/pacs-sketch
  sketch:
    train: data/domains/pacs-sketch
    test:
      sketch: {hold_out: 0.25}
      art: data/domains/pacs-art_painting
      cartoon: data/domains/pacs-cartoon
      photo: data/domains/pacs-photo
