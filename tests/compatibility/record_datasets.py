"""Writes the data of a release's fixture: images in each container and style of labels, and embeddings."""

import gzip
import io
import json
import shutil
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch
import zarr
from PIL import Image

CLASSES = ["cat", "dog", "owl"]


def draw(label, *seed, size=16):
    """Draw smooth blotches on the colour of a class, so that no two images are near copies."""
    colour = np.random.default_rng(sum(label.encode())).integers(40, 215, 3)
    blotches = np.random.default_rng([*seed, *label.encode()]).normal(0, 25, (4, 4, 3))
    return Image.fromarray((colour + blotches).clip(0, 255).astype(np.uint8)).resize((size, size))


def write_classes(folder, classes, numbers, seed):
    for label in classes:
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            draw(label, seed, number).save(folder / label / f"{number}.png")


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def encoded(image, kind="png"):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write_images(folder):
    """Write the sets that most studies use."""
    sets = {"train": (CLASSES, 8), "val": (CLASSES, 4), "cal": (CLASSES, 8), "odd": (["fern", "moss"], 3)}
    for seed, (name, (classes, count)) in enumerate((sets | {"more": (["rock"], 4)}).items()):
        write_classes(folder / name, classes, range(count), seed)
    write_classes(folder / "tune", ["sand"], range(4), 5)
    (folder / "odd/fern/broken.png").write_bytes(b"not an image")
    train = sorted(folder.glob("train/*/*"))
    rows = [(file.relative_to(folder), CLASSES.index(file.parent.name), file.stem) for file in train]
    (folder / "train.csv").write_text(lines([("path", "label", "patient"), *rows]))
    shutil.make_archive(folder / "odd", "zip", folder, "odd")
    shutil.make_archive(folder / "more", "tar", folder, "more")
    np.save(folder / "pixels.npy", np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8))


def write_labelled(folder):
    """Write six labelled images in each container, and return a study's entries for them."""
    labels = ["owl", "cat", "dog", "cat", "owl", "dog"]  # not in the order of their paths
    codes = [CLASSES.index(label) for label in labels]
    stems = ["2", "10", "a b", "B", "é", "007"]
    images = [draw(label, 10, number) for number, label in enumerate(labels)]
    files, names = list(map(encoded, images)), [f"{stem}.png" for stem in stems]
    paths = [f"{label}/{name}" for label, name in zip(labels, names, strict=True)]

    def rows(*columns):
        return list(zip(*columns, strict=True))

    def records(**columns):
        return [dict(zip(columns, row, strict=True)) for row in rows(*columns.values())]

    def json_lines(**columns):
        return lines([json.dumps(record)] for record in records(**columns))

    flat, listed = dict(rows(names, files)), [f"folder/{path}" for path in paths]
    write_files(folder / "folder", dict(rows(paths, files)) | {"LICENSE.txt": "Free.", ".hidden": "x"})
    write_files(folder / "nested", {f"site/{path}": file for path, file in rows(paths, files)})
    write_files(
        folder / "meta-csv", flat | {"metadata.csv": lines([("file_name", "label"), *rows(names, labels)])}
    )
    write_files(folder / "meta-jsonl", flat | {"metadata.jsonl": json_lines(file_name=names, label=labels)})
    write_files(folder / "beside-cls", flat | {f"{stem}.cls": str(code) for stem, code in rows(stems, codes)})
    sidecars = {f"{stem}.json": json.dumps({"label": label}) for stem, label in rows(stems, labels)}
    write_files(folder / "beside-json", flat | sidecars)
    for kind in ("zip", "tar", "gztar", "xztar", "bztar"):
        shutil.make_archive(folder / "packed", kind, folder / "folder")
    shutil.make_archive(folder / "wrapped", "zip", folder, "folder")
    shutil.make_archive(folder / "meta", "zip", folder / "meta-csv")
    for name in ("shards", "json-shards", "parts", "cifar"):
        (folder / name).mkdir()
    for part, numbers in enumerate([(2, 0, 1), (3, 4, 5)]):
        numbered, named = {}, {}
        for n in numbers:
            numbered |= {f"s{n}.png": files[n], f"s{n}.cls": str(codes[n]).encode()}
            named |= {f"s{n}.png": files[n], f"s{n}.json": json.dumps({"label": labels[n]}).encode()}
        write_tar(folder / f"shards/test-{part:03d}.tar", numbered)
        write_tar(folder / f"json-shards/test-{part:03d}.tar", named)
        table = pa.table({"image": files, "label": labels}).take(list(numbers))
        pq.write_table(table, folder / f"parts/test-{part:05d}-of-00002.parquet")

    one_hot = [(path, *(int(label == name) for name in CLASSES)) for path, label in rows(listed, labels)]
    coco = {
        "images": records(id=range(6), file_name=listed),
        "annotations": records(id=range(6), image_id=range(6), category_id=codes),
        "categories": records(id=range(3), name=CLASSES),
    }
    by_class = {name: [path for path, label in rows(listed, labels) if label == name] for name in CLASSES}
    windows = lines([("path", "label"), *rows(listed, labels)], ";").replace("/", "\\").replace("\n", "\r\n")
    tables = {
        "names.csv": lines([("path", "label"), *rows(listed, labels)]),
        "codes.tsv": lines([("path", "class"), *rows(listed, codes)], "\t"),
        "columns.csv": lines([("shot", "animal", "fold"), *rows(paths, labels, [1, 1, 1, 1, 0, 0])]),
        "one-hot.csv": lines([("path", *CLASSES), *one_hot]),
        "windows.csv": windows.encode("cp1252"),
        "list.txt": lines(rows(paths, codes), " "),
        "mxnet.lst": lines(rows(range(6), codes, listed), "\t"),
        "records.jsonl": json_lines(path=listed, label=labels),
        "records.json": json.dumps(records(path=listed, label=codes)),
        "by-class.json": json.dumps(by_class),
        "by-path.json": json.dumps(dict(rows(listed, labels))),
        "coco.json": json.dumps(coco),
        "classes.txt": lines(rows(CLASSES)),
        "id2label.json": json.dumps(dict(enumerate(CLASSES))),
    }
    write_files(folder, tables)
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": CLASSES}}}}
    hub = pa.table({"image": records(bytes=files, path=names), "label": codes})
    pq.write_table(hub.replace_schema_metadata({"huggingface": json.dumps(features)}), folder / "hub.parquet")
    pq.write_table(pa.table({"image": files, "label": labels}), folder / "bytes.parquet")
    pq.write_table(pa.table({"path": listed, "label": labels}), folder / "paths.parquet")

    pixels = np.stack(images)
    np.save(folder / "pixels.npy", pixels)
    np.save(folder / "labels.npy", codes)
    np.save(folder / "names.npy", labels)
    np.savez(
        folder / "splits.npz", test_images=pixels, test_labels=np.array(codes)[:, None], val_images=pixels[:2]
    )
    planes = [np.asarray(image.resize((32, 32))).transpose(2, 0, 1).tobytes() for image in images]
    arrays = {
        "cifar/test_batch.bin": b"".join(bytes([code]) + plane for code, plane in rows(codes, planes)),
        "cifar/batches.meta.txt": lines(rows(CLASSES)),
        "t10k-images-idx3-ubyte.gz": gzip.compress(
            struct.pack(">4i", 2051, 6, 16, 16) + pixels[..., 0].tobytes()
        ),
        "t10k-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2i", 2049, 6) + bytes(codes)),
    }
    write_files(folder, arrays)

    here, coded = folder.name, {"class_names": CLASSES}
    plain = """folder meta-csv meta-jsonl beside-json packed.zip packed.tar packed.tar.gz packed.tar.xz
    packed.tar.bz2 wrapped.zip meta.zip json-shards parts names.csv one-hot.csv windows.csv records.jsonl
    by-class.json by-path.json coco.json hub.parquet bytes.parquet paths.parquet cifar/test_batch.bin"""
    entries = {path.replace("/", "-"): {"path": path} for path in plain.split()} | {
        "nested": {"path": "nested", "labels_from": "parent_folder"},
        "subfolder": {"path": "wrapped.zip", "subfolder": "folder"},
        "excluded": {"path": "folder", "exclude": "*/10.png"},
        "some-classes": {"path": "folder", "classes": ["owl", "cat"]},
        "sampled": {"path": "names.csv", "limit_per_class": 1, "seed": 2},
        "beside-cls": {"path": "beside-cls"} | coded,
        "shard-range": {"path": "shards/test-{000..001}.tar"} | coded,
        "shard-pattern": {"path": "shards/test-*.tar"} | coded,
        "codes.tsv": {"path": "codes.tsv", "class_names": f"{here}/classes.txt"},
        "records.json": {"path": "records.json", "class_names": f"{here}/id2label.json"},
        "columns.csv": {"path": "columns.csv", "root": f"{here}/folder", "where": {"fold": 1}}
        | {"path_column": "shot", "label_column": "animal"},
        "list.txt": {"path": "list.txt", "root": f"{here}/folder"} | coded,
        "mxnet.lst": {"path": "mxnet.lst"} | coded,
        "pixels.npy": {"path": "pixels.npy"} | coded,
        "named-pixels": {"path": "pixels.npy", "labels": f"{here}/names.npy"},
        "splits.npz": {"path": "splits.npz", "array": "test_images"} | coded,
        "mnist": {"path": "t10k-images-idx3-ubyte.gz"} | coded,
    }
    return {name: entry | {"path": f"{here}/{entry['path']}"} for name, entry in entries.items()}


def write_unlabelled(folder):
    """Write sets with no labels, or none of train's, and return a study's entries for them."""
    kinds = ["png", "jpeg", "webp", "bmp", "tiff", "gif"]
    files = {f"{number}.{kind}": encoded(draw("rock", 11, number), kind) for number, kind in enumerate(kinds)}
    write_files(folder / "flat", files)
    write_classes(folder / "numbers", ["1", "2", "10"], range(1), 12)
    deep = np.random.default_rng(0).integers(0, 4096, (2, 8, 8), np.uint16)
    write_files(
        folder / "deep", {f"{n}.png": encoded(Image.fromarray(image)) for n, image in enumerate(deep)}
    )
    paths = [f"flat/{name}" for name in reversed(files)]
    tables = {
        "paths.txt": lines([path] for path in paths),
        "openood.txt": lines(([path, -1] for path in paths), " "),
        "integers.csv": lines([("path", "label"), *zip(paths, [10, 2, 1] * 2, strict=True)]),
    }
    write_files(folder, tables)
    here = folder.name
    return {name: {"path": f"{here}/{name}"} for name in ("flat", "numbers", *tables)} | {
        "ignored-labels": {"path": f"{here}/numbers", "labelled": False},
        "deep": {"path": f"{here}/deep", "pixel_range": [0, 4095]},
    }


def write_embeddings(folder):
    """Write precomputed sets with logits, and return a model's `embeddings` for them."""
    generator = np.random.default_rng(0)
    centres = np.abs(generator.normal(0, 2, (3, 6)))
    counts = {"train": 60, "val": 45, "cal": 24, "odd": 20, "more": 20, "moved": 12, "tune": 20}
    for name, count in counts.items():
        labels = np.arange(count) % 3
        means = 0.5 if name in ("odd", "more", "tune") else centres[labels]
        rows = np.abs(generator.normal(means, 1, (count, 6))).astype(np.float32)
        np.savez(folder / f"{name}.npz", embedding=rows, label=labels, logits=rows @ centres.T)
    ood = {name: f"{name}.npz" for name in ("odd", "more")}
    files = {"train": "train.npz", "val": "val.npz", "calibration": "cal.npz"}
    return files | {"ood": ood, "shifted": {"moved": "moved.npz"}}


def write_embedding_files(folder):
    """Write precomputed sets in each other format, and return a model's `embeddings` for them."""
    folder.mkdir()
    generator, codes = np.random.default_rng(1), np.arange(18) % 3
    labels = [CLASSES[code] for code in codes]

    def rows(dtype=np.float32):
        return generator.normal(2 * np.eye(3, 4)[codes] + 3).astype(dtype)

    pq.write_table(pa.table({"embedding": list(rows()), "label": labels}), folder / "train.parquet")
    np.save(folder / "val.npy", rows(np.float64))
    (folder / "val.txt").write_text(lines([label] for label in labels))
    np.savez(folder / "named.npz", first=rows(), second=rows(), kind=labels)
    np.savez(folder / "guessed.npz", features=rows(np.float16), y=codes)
    safetensors.numpy.save_file({"embedding": rows(), "label": codes}, folder / "rows.safetensors")
    torch.save({"embedding": torch.from_numpy(rows()), "label": torch.from_numpy(codes)}, folder / "rows.pt")
    zarr.save_group(folder / "group.zarr", embedding=rows(), label=codes)
    zarr.save_array(folder / "bare.zarr", rows())
    for part in (2, 10):
        np.save(folder / f"part_{part}.npy", rows())
    here = folder.name
    ood = ["guessed.npz", "rows.safetensors", "rows.pt", "group.zarr", "bare.zarr"]
    return {
        "train": f"{here}/train.parquet",
        "val": {"path": f"{here}/val.npy", "labels": f"{here}/val.txt"},
        "calibration": {"path": f"{here}/named.npz", "array": "second", "label_column": "kind"},
        "ood": {name: f"{here}/{name}" for name in ood} | {"parts": f"{here}/part_*.npy"},
    }
