"""Names the well-known formats that tpose does not read, and says how to get at their arrays."""

from __future__ import annotations

import os
import re

from tpose.core.errors import TposeError
from tpose.core.options import RAW, STACK

_BIO_FORMATS = "convert it with Bio-Formats, as in bfconvert FILE out.ome.tif"
_ITK = "convert it with SimpleITK, as in WriteImage(ReadImage(FILE), 'out.nii')"
_MAGICK = "convert it with ImageMagick, as in magick FILE out.tif"
_SAVE = "and save them with numpy.savez"

# A pattern for a file's first bytes, what such a file is, and what to do. The first match counts.
_SIGNATURES = (
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the data with git lfs pull"),
    (
        rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh",
        "compressed",
        "decompress it first, as in zcat a.nc.gz > a.nc",
    ),
    (rb".{257}ustar|7z\xbc\xaf|Rar!\x1a", "an archive", "unpack it first"),
    (rb"\x0e\x03\x13\x01", "HDF4", "convert it to HDF5 first, with h4toh5"),
    (rb"<!DOCTYPE|<!doctype|<html", "a web page", "its download failed, so fetch it again"),
    (
        rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",
        "a PyTorch checkpoint in the legacy format, from before version 1.6",
        "save it again, as with torch.save(torch.load(OLD, weights_only=True), NEW)",
    ),
    (rb".{128}DICM", "DICOM", "convert its folder to NIfTI first, as in dcm2niix FOLDER"),
    (rb"NRRD000", "NRRD", _ITK),
    (rb"(ObjectType|NDims) ?=", "MetaImage", _ITK),
    (rb"# vtk DataFile", "VTK", _ITK),
    (rb"GGUF", "GGUF", "use the model's safetensors files, or read it with the gguf package"),
    (rb"ZISRAWFILE", "Zeiss CZI", _BIO_FORMATS),
    (rb"\xda\xce\xbe\x0a", "Nikon ND2", _BIO_FORMATS),
    (rb"\x70\0\0\0.{4}\x2a.{4}<\0", "Leica LIF", _BIO_FORMATS),
    (rb"OLYMPUSRAWFORMAT", "Olympus OIR", _BIO_FORMATS),
    (rb"GIF8[79]a", "GIF", _MAGICK),
    (rb"RIFF.{4}WEBP", "WebP", _MAGICK),
    (rb"BM.{4}\0{4}.{4}[\x0c\x28\x38\x6c\x7c]\0{3}", "BMP", _MAGICK),
    (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "JPEG 2000", _MAGICK),
    (rb"\0\0\0\x0cJXL ", "JPEG XL", _MAGICK),
    (rb"\x76\x2f\x31\x01", "OpenEXR", _MAGICK),
    (rb".{4}ftyp(hei|mif1|avif)", "HEIF or AVIF", _MAGICK),
    (
        rb".{4}ftyp|RIFF.{4}AVI |\x1a\x45\xdf\xa3",
        "a video",
        f"save its frames, as in ffmpeg -i FILE frame%06d.png, and join them with {STACK}",
    ),
    (rb"RIFF.{4}WAVE|fLaC|OggS", "audio", f"read its samples with soundfile, {_SAVE}"),
    (rb"PAR1", "Parquet", f"read its columns with pyarrow, {_SAVE}"),
    (rb"ARROW1", "Arrow", f"read its columns with pyarrow, {_SAVE}"),
    (rb"BUFR", "BUFR", f"read its values with pdbufr, {_SAVE}"),
    (rb"#ASDF ", "ASDF", f"read its arrays with asdf, {_SAVE}"),
    (rb"root\0", "ROOT", f"read its branches with uproot, {_SAVE}"),
)
# Formats that have no signature.
_SUFFIXES = {
    ".dcm": ("DICOM", "convert its folder to NIfTI first, as in dcm2niix FOLDER"),
    ".onnx": ("ONNX", f"read its weights with onnx.numpy_helper.to_array, {_SAVE}"),
    ".mgh": ("FreeSurfer's MGH", "convert it first, as in mri_convert FILE out.nii"),
    ".dm3": ("DigitalMicrograph's", _BIO_FORMATS),
    ".dm4": ("DigitalMicrograph's", _BIO_FORMATS),
    ".csv": ("text", f"read its columns with numpy.loadtxt, {_SAVE}"),
}


def unknown(label: str, start: bytes) -> TposeError:
    """The error for a file that no probe accepts."""
    cause, suffix = f"{label} is in no format that tpose reads.", os.path.splitext(label)[1].lower()
    matches = (row[1:] for row in _SIGNATURES if re.match(row[0], start, re.DOTALL))
    if found := next(matches, None) or _SUFFIXES.get(suffix):
        return TposeError(cause, f"It is {found[0]}: {found[1]}.")
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95")):
        remedy = "It looks pickled, and tpose never unpickles: save it with numpy.save."
    elif suffix == ".mat":
        remedy = "If it is a MATLAB file of version 4, save it again with save('FILE.mat', '-v7')."
    else:
        remedy = f"If it holds bare values, describe them with {RAW}, as in {RAW('i2:-1,385')}."
    return TposeError(cause, remedy)


def refuse_n5(folder: str) -> None:
    """Refuse a folder that is no Zarr store, if it is N5."""
    if os.path.isfile(os.path.join(folder, "attributes.json")) or folder.lower().endswith(".n5"):
        raise TposeError(
            f"{folder} is in no format that tpose reads.",
            "It is N5: copy its arrays to Zarr first, as with TensorStore's n5 and zarr3 drivers.",
        )
