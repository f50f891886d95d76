"""Print the images a second that PyTorch's DataLoader decodes, crops, mirrors and normalizes.

Usage: torch_loader.py FOLDER WORKERS BATCH_SIZE EPOCHS
"""

import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

RESIZE, CROP = 256, 224


class Photos(torch.utils.data.Dataset):
    """torchvision's Resize, RandomCrop, RandomHorizontalFlip, ToTensor and Normalize, which call Pillow in this way."""

    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*/*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        image = image.resize([side * RESIZE // min(image.size) for side in image.size], Image.BILINEAR)
        left, top = (random.randint(0, side - CROP) for side in image.size)
        image = image.crop((left, top, left + CROP, top + CROP))
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
        return pixels.sub_(128).div_(64), int(self.files[index].parent.name)


if __name__ == "__main__":
    workers, batch_size, epochs = map(int, sys.argv[2:])
    photos = Photos(sys.argv[1])
    loader = torch.utils.data.DataLoader(photos, batch_size, True, num_workers=workers, persistent_workers=True)
    for epoch in range(epochs + 1):
        if epoch == 1:
            start = time.perf_counter()
        for _ in loader:
            pass
    print(epochs * len(photos) / (time.perf_counter() - start))
