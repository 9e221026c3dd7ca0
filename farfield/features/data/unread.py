"""What to do about data that is in a format which farfield does not read, or is not named directly."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from farfield.errors import abbreviate

_CONVERT = "Save the images as files, or as a uint8 `.npy` array with `labels.npy` beside it."
_ADVICE = {
    r"data_batch_\d|test_batch|batches\.meta|meta|(train|test)|cifar-\d+-python.*": (
        "CIFAR's Python batches are pickles, which farfield does not load. Use its binary version, or a name "
        "such as `torchvision:cifar10/train`."
    ),
    r".*\.(pkl|pickle|p|pt|pth)": f"farfield does not unpickle images. {_CONVERT}",
    r".*\.arrow": "These are Arrow files of Hugging Face. Write them with `Dataset.to_parquet`.",
    r".*\.(h5|hdf5|mat|mdb|rec|tfrecords?(-.*)?)": f"farfield does not read this format. {_CONVERT}",
    r".*\.(dcm|dicom|nii|nii\.gz|svs)": "Medical formats are not decoded. Convert them to PNG or TIFF.",
    r".*\.(7z|rar|zst)": "Unpack it first.",
    r".*\.xlsx?": "Save the sheet as CSV.",
    r".*\.(zip|npz|csv|tsv|jsonl)": "Name the file that you mean.",
}


def way_on(files: Sequence[str]) -> str | None:
    """Advice for the first kind of file that there is any for."""
    names = [PurePosixPath(file).name for file in files]
    for pattern, advice in _ADVICE.items():
        if matching := [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]:
            return f"Found {abbreviate(matching, 3)}. {advice}"
    return None
