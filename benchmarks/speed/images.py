"""The input images of the speed benchmarks. All are distinct, so none is a cache hit."""

from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image
from timm.data import create_transform
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder

JPEG_WIDTH, JPEG_HEIGHT = 500, 375
CROP_MARGIN = 64


class ImageFileDataset(Dataset):
    """Image files, decoded by Pillow and transformed."""

    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def load_photos(args, image_count):
    """Return preprocessed photos of 224 x 224; beyond the dataset's size, shifted copies."""
    dataset = ImageFolder(args.data / "photos", create_transform(224))
    X = torch.empty(image_count, 3, 224, 224)
    for index in range(image_count):
        shift, source_index = divmod(index, len(dataset))
        X[index] = X[source_index].roll(shift, 2) if shift else dataset[index][0]
    return X


def write_jpeg_files(directory, sources, file_count):
    """Write distinct 500 x 375 crops of the PIL images `sources`, and return their paths."""
    size = (JPEG_WIDTH + CROP_MARGIN, JPEG_HEIGHT + CROP_MARGIN)
    sources = [source.convert("RGB").resize(size, Image.BICUBIC) for source in sources]

    def write_file(index):
        offset, source_index = divmod(index, len(sources))
        top, left = divmod(offset, CROP_MARGIN)
        path = directory / f"{index:06}.jpg"
        box = (left, top, left + JPEG_WIDTH, top + JPEG_HEIGHT)
        sources[source_index].crop(box).save(path, quality=90)
        return path

    with ThreadPoolExecutor() as executor:
        return list(executor.map(write_file, range(file_count)))
