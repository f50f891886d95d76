"""What people pass by mistake where a model or a dataset should be."""

import re
from mmap import mmap

DETECTRON_REMEDY = (
    "Detectron builds its net in Python, from the .yaml. To get it, run Detectron's `tools/convert_pkl_to_pb.py --cfg "
    "CONFIG.yaml --out_dir DIR TEST.WEIGHTS FILE.pkl`, or Detectron2's `tools/deploy/export_model.py --export-method "
    "caffe2_tracing --format caffe2`, and pass the folder that it writes."
)

_HEAD_BYTES = 4096
_ZIP_TAIL_BYTES = 1 << 17
_ARCHIVES = {
    rb"PK\x03\x04|PK\x05\x06": "zip",
    rb"\x1f\x8b\x08": "gzip",
    rb"BZh[1-9]1AY&SY": "bzip2",
    rb"\xfd7zXZ\0": "xz",
    rb"7z\xbc\xaf\x27\x1c": "7z",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"Rar!\x1a\x07": "rar",
    rb".{257}ustar(\x0000|  \0)": "tar",
}
_BLANK = re.compile(rb"(\xef\xbb\xbf)?\s*\x1a?|(\xff\xfe|\xfe\xff)[\s\0]*")
_IMAGE = rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP"
_HTML = r"(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype\s+html|html|head|body|meta|title|script)\b"


def is_image(content: bytes | mmap) -> bool:
    return bool(re.match(_IMAGE, content[:16], re.DOTALL))


def explain(content: bytes | mmap) -> str | None:
    """What the file is and what to do about it, as words that follow its name; None if it is no known mistake."""
    head = content[:_HEAD_BYTES]
    # The signs are all ASCII, so they show in any encoding once zeros and a byte order mark are gone.
    text = head.decode("ascii", "ignore").replace("\0", "").lstrip()
    if len(content) == len(head) and _BLANK.fullmatch(head):
        return "is empty. Download or export it again."
    if text.startswith(("version https://git-lfs", "version https://hawser")):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if re.match(_HTML, text, re.IGNORECASE | re.DOTALL):
        return "is an HTML page, probably saved by a download that failed. Download the raw file."
    if is_image(head):
        return "is an image. Check the path and the order of the arguments."
    if head.startswith(b"PK\x03\x04") and b"PK\x05\x06" not in content[-_ZIP_TAIL_BYTES:]:
        return "is a truncated zip archive or .npz file. Download or save it again."
    if head.startswith(b"PK\x03\x04") and b"/data.pkl" in head[:300]:
        return "is a PyTorch checkpoint. Export the model to ONNX in PyTorch, and pass the .onnx file."
    if head.startswith(b"\x89HDF\r\n"):
        return "is an HDF5 file, which devplace does not read. Save its arrays with numpy.savez."
    for signature, kind in _ARCHIVES.items():
        if re.match(signature, head, re.DOTALL):
            return f"is a {kind} archive. Unpack it, and pass what it holds."
    return None
