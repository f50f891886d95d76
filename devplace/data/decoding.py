"""From an image file's bytes to 8-bit pixels, with a warning wherever the file leaves that open."""

import io
import warnings
from typing import TYPE_CHECKING

import numpy as np

from devplace.errors import DevplaceWarning

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but it hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
_WHITE, _WHITE_IN_16_BITS, _WHITE_IN_12_BITS = 255, 65535, 4095


class ImageDecoder:
    """Decodes the images of one dataset, and gives each kind of warning once."""

    def __init__(self, background: int | None = None) -> None:
        self.background = background
        self._warned: set[str] = set()

    def decode(self, content: bytes, what: str) -> "Image":
        """An upright image in mode RGB or L. Raises ValueError, for the caller to say which image it was."""
        from PIL import Image, ImageOps, UnidentifiedImageError

        try:
            # Pillow's warnings pass: this runs on reading threads, and a filter would silence the whole process.
            stored = Image.open(io.BytesIO(content), formats=_FORMATS)
            # A camera's JPEG may carry a preview as a second frame.
            has_frames = stored.format != "MPO" and getattr(stored, "is_animated", False)
            image = ImageOps.exif_transpose(stored)
            assert image is not None
            is_deep = image.mode[0] in "IF"
            if not is_deep and image.has_transparency_data:
                image = image.convert("RGBA")
            elif not is_deep and image.mode not in ("RGB", "L"):
                image = image.convert("RGB")
        except UnidentifiedImageError:
            raise ValueError("it is not an image in a known format") from None
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            raise ValueError(f"the image is damaged or too large ({error})") from error
        if has_frames:
            self._warn(what, "has several frames or pages, and only the first is read. Save each as a file to use all.")
        if is_deep:
            return self._in_8_bits(image, what, has_16_bits=image.mode.startswith("I;16") or stored.format != "TIFF")
        return self._opaque(image, what) if image.mode == "RGBA" else image

    def _in_8_bits(self, image: "Image", what: str, has_16_bits: bool) -> "Image":
        """Pillow would clip such pixels, where it should scale them."""
        from PIL import Image

        pixels = np.asarray(image)
        low, high = pixels.min(), pixels.max()
        if has_16_bits and image.mode != "F":
            if 0 < high <= _WHITE_IN_12_BITS:
                self._warn(
                    what, "has 16-bit pixels, but uses so little of their range that it is read as nearly black. "
                    "Stretch its values to 65535, or save arrays in an .npz file."
                )  # fmt: skip
            return Image.fromarray((pixels >> 8).astype(np.uint8))
        kind, whites = ("floats", (1, _WHITE)) if image.mode == "F" else ("integers", (_WHITE, _WHITE_IN_16_BITS))
        if (white := next((white for white in whites if low >= 0 and high <= white), None)) is None:
            raise ValueError(
                f"its pixels are 32-bit {kind} from {low:g} to {high:g}, and it does not say which value is white. "
                "Save it with 8 or 16 bits, or save arrays in an .npz file"
            )
        self._warn(
            what, f"has pixels of 32-bit {kind}, whose range it does not state. Going by its values, {white} is taken "
            "as white. If that is wrong, save it with 8 or 16 bits."
        )  # fmt: skip
        return Image.fromarray((pixels * (_WHITE / white)).round().astype(np.uint8))

    def _opaque(self, image: "Image", what: str) -> "Image":
        from PIL import Image

        if image.getchannel("A").getextrema()[0] == _WHITE:
            return image.convert("RGB")
        if self.background is None:
            self._warn(what, "has transparent pixels, which are laid over white. Choose the gray with `background=`.")
        ground = Image.new("RGB", image.size, (_WHITE if self.background is None else self.background,) * 3)
        ground.paste(image, mask=image)
        return ground

    def _warn(self, what: str, remark: str) -> None:
        if remark not in self._warned:
            self._warned.add(remark)
            warnings.warn(f"{what} {remark} Other such images are read alike.", DevplaceWarning, stacklevel=2)
