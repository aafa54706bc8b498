"""One image in many formats and modes, beside hidden, system and text files."""

import numpy as np
from PIL import Image

from tests.support import PIXELS


def write_image_variants(root):
    """Return the paths of the images, each of which shows ``PIXELS[0]``."""
    gray = Image.fromarray(PIXELS[0])
    rgb, exif = gray.convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    images = {
        **{
            f"=formats/=1+1.{suffix}": (rgb, {"lossless": True})
            for suffix in ("PNG", "webp", "bmp", "tif", "gif")
        },
        # The content determines the format, so these are lossless despite the suffix.
        **{f"=formats/<b>x.{suffix}": (rgb, {"format": "png"}) for suffix in ("JPG", "jpeg")},
        **{
            f"<b>modes/{mode}.tiff": (gray.convert(mode), {})
            for mode in ("L", "LA", "P", "RGBA", "CMYK")
        },
        "<b>modes/16 bits.png": (Image.fromarray(PIXELS[0].astype(np.uint16) * 257), {}),
        "café 数字/nested/deep/rotated.png": (rgb.rotate(90, expand=True), {"exif": exif}),
        "café 数字/wider.png": (Image.fromarray(np.pad(PIXELS[0], ((0, 0), (3, 3)))), {}),
    }
    other_files = [
        ".DS_Store",
        "=formats/._x.jpg",
        "=formats/Thumbs.db",
        "notes.txt",
        "docs/notes.txt",
    ]
    other_files += [
        ".ipynb_checkpoints/x.png",
        "<b>modes/.ipynb_checkpoints/x.png",
        "__MACOSX/x.png",
    ]
    for name in (*images, *other_files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("not an image")
    for name, (image, options) in images.items():
        image.save(root / name, **options)
    return [root / name for name in images]
