# The ImageNet study of "Dissecting Mahalanobis: How Feature Geometry and Normalization Shape OOD Detection".
# NOT RUN: it is validated, and its architectures are built in the tests, but it has not been run on ImageNet.
#
# `openood` is OpenOOD 1.5's data folder. The fine-tuned MAE is a file from its authors.
# imagenet-published.csv has the paper's FPRs at beta = 0, under the names used here. It has none for DINOV3.
name: imagenet
store: ./store

# OpenOOD's conventions
metric: fpr95_openood
exif_rotation: false
label_space: imagenet-1k

models:
  - {name: BEiTV2 In1k, timm: beitv2_base_patch16_224.in1k_ft_in1k}
  - {name: BEiTV2 In21k, timm: beitv2_base_patch16_224.in1k_ft_in22k}
  - {name: DINOV2, timm: vit_base_patch14_dinov2.lvd142m}
  - {name: DINOV3, timm: vit_base_patch16_dinov3.lvd1689m, arguments: {global_pool: token}}
  - {name: MAE In1k, timm: vit_base_patch16_224.mae, checkpoint: weights/mae_finetuned_vit_base.pth,
     arguments: {global_pool: avg}, crop_pct: 0.875}
  - {name: ViT, timm: vit_base_patch16_224.augreg_in1k}
  - {name: ViT In21K, timm: vit_base_patch16_224.augreg_in21k}
  - {name: ViT In21K In1k, timm: vit_base_patch16_224.augreg_in21k_ft_in1k}
  - {name: ViT-S In21K In1k, timm: vit_small_patch16_224.augreg_in21k_ft_in1k}
  - {name: ViT-L In21K In1k, timm: vit_large_patch16_224.augreg_in21k_ft_in1k}
  - {name: ViT CLIP In1k, timm: vit_base_patch16_clip_224.laion2b_ft_in1k}
  - {name: ViT CLIP In12k In1k, timm: vit_base_patch16_clip_224.laion2b_ft_in12k_in1k}
  - {name: ViT-L CLIP In12k In1k, timm: vit_large_patch14_clip_336.laion2b_ft_in12k_in1k}
  - {name: EVA02, timm: eva02_base_patch14_224.mim_in22k}
  - {name: EVA02 In1k, timm: eva02_base_patch14_448.mim_in22k_ft_in1k}
  - {name: EVA02 In21k, timm: eva02_base_patch14_448.mim_in22k_ft_in22k}
  - {name: EVA02 In21k In1k, timm: eva02_base_patch14_448.mim_in22k_ft_in22k_in1k}
  - {name: EVA02-L In22k In1k, timm: eva02_large_patch14_448.mim_m38m_ft_in22k_in1k}
  - {name: EVA02-S In22k In1k, timm: eva02_small_patch14_336.mim_in22k_ft_in1k}
  - {name: DeiT3, timm: deit3_base_patch16_224.fb_in1k}
  - {name: DeiT3 In21k In1k, timm: deit3_base_patch16_224.fb_in22k_ft_in1k}
  - {name: DeiT3 FB In22k In1k, timm: deit3_base_patch16_384.fb_in22k_ft_in1k}
  - {name: DeiT3-L In22k In1k, timm: deit3_large_patch16_384.fb_in22k_ft_in1k}

train: {path: openood/benchmark_imglist/imagenet/train_imagenet.txt, root: openood/images_largescale}
# OpenOOD's val_imagenet.txt is a small split for tuning. Its figures are on this one.
val: {path: openood/benchmark_imglist/imagenet/test_imagenet.txt, root: openood/images_largescale}
ood:
  ninco: {path: openood/benchmark_imglist/imagenet/test_ninco.txt, root: openood/images_largescale, group: near}
  ssb-hard: {path: openood/benchmark_imglist/imagenet/test_ssb_hard.txt, root: openood/images_largescale, group: near}
  inaturalist: {path: openood/benchmark_imglist/imagenet/test_inaturalist.txt, root: openood/images_largescale, group: far}
  openimage-o: {path: openood/benchmark_imglist/imagenet/test_openimage_o.txt, root: openood/images_largescale, group: far}
  textures: {path: openood/benchmark_imglist/imagenet/test_textures.txt, root: openood/images_classic, group: far}

# The authors' ImageNet settings. At these models' widths, ViM's default dimensions are its authors' too.
# ash and scale are left out: they need non-negative features, which none of these transformers has.
detectors:
  - {detector: knn, arguments: {k: 1000}}
  - {detector: nnguide, arguments: {sample: 0.01}}
  - vim
  - react
  - fdbd
  - nci
  - neco
  - she
