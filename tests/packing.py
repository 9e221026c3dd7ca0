"""The images of class folders, packed in each format that farfield reads."""

import io
import json
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

FORMATS = ("list", "csv", "zip", "tar", "xztar", "shards", "parquet")


def pack(folder, kind):
    files = sorted(folder.glob("*/*"))
    labels = [file.parent.name for file in files]
    if kind in ("zip", "tar", "xztar"):
        return shutil.make_archive(str(folder), kind, folder.parent, folder.name)
    if kind in ("list", "csv"):
        separator = "," if kind == "csv" else " "
        lines = [f"{file.relative_to(folder.parent)}{separator}{file.parent.name}\n" for file in files]
        target = folder.with_suffix(".csv" if kind == "csv" else ".txt")
        target.write_text("path,label\n" * (kind == "csv") + "".join(lines))
        return str(target)
    if kind == "shards":
        for shard in (0, 1):
            with tarfile.open(f"{folder}-{shard:03d}.tar", "w") as tar:
                for number in range(shard, len(files), 2):
                    sidecar = (
                        ("json", json.dumps({"label": labels[number]})) if shard else ("cls", labels[number])
                    )
                    for suffix, data in (
                        ("png", files[number].read_bytes()),
                        (sidecar[0], sidecar[1].encode()),
                    ):
                        member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))
        return f"{folder}-{{000..001}}.tar"
    names = sorted(set(labels), reverse=True)
    table = pa.table(
        {
            "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
            "label": [names.index(label) for label in labels],
        }
    )
    described = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(described)}),
        f"{folder}.parquet",
        row_group_size=4,
    )
    return f"{folder}.parquet"
