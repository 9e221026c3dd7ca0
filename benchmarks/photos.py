"""Generated JPEGs that cost as much to decode as photographs, and a plain timm loop over files."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import timm
import torch
from PIL import Image

IMAGENET_SIZE = (500, 375)
CAMERA_SIZE = (4000, 3000)
_CLASSES = 4


def photo(size, seed):
    """Noise at several scales, which fades towards the finest, as a photograph's detail does."""
    generator, (width, height) = np.random.default_rng(seed), size
    image = Image.new("RGB", size, "grey")
    for cell, weight in ((128, 0.9), (32, 0.4), (8, 0.25), (2, 0.12)):
        cells = generator.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        image = Image.blend(image, Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR), weight)
    return image


def write_photos(folder, count, size, distinct=64):
    """Write class folders, and return the files in a listing's order.

    Only `distinct` pictures are drawn. Bytes after the JPEG's end make each file a new image to the cache.
    """
    files = sorted(folder / str(number % _CLASSES) / f"{number:07}.jpg" for number in range(count))
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda seed: photo(size, seed).save(files[seed], quality=90), range(min(distinct, count))
            )
        )
    for number, file in enumerate(files[distinct:]):
        shutil.copyfile(files[number % distinct], file)
        with file.open("ab") as stream:
            stream.write(str(number).encode())
    return files


class Files(torch.utils.data.Dataset):
    def __init__(self, files, transform):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(Image.open(self.files[index]).convert("RGB"))


def own_transform(model, **options):
    return timm.data.create_transform(**timm.data.resolve_data_config({}, model=model), **options)


@torch.inference_mode()
def plain_loop(model, files, workers, batch_size, device="cpu"):
    """What most people write: a `DataLoader` with the model's own transform, under torch's defaults."""
    on_gpu = device != "cpu"
    batches = torch.utils.data.DataLoader(
        Files(files, own_transform(model)), batch_size, num_workers=workers, pin_memory=on_gpu
    )
    rows = [
        model.forward_head(model.forward_features(batch.to(device, non_blocking=on_gpu)), pre_logits=True)
        for batch in batches
    ]
    return torch.cat(rows).cpu().numpy()
