"""A generated dataset: red and yellow discs on noisy green."""

import torch

from agrikern.detect.photos import as_image


def write_dataset(folder, train=16, val=8, size=(96, 128)):
    """Returns the path of its data.yaml."""
    generator, (height, width) = torch.Generator().manual_seed(0), size
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    for split, count in (("train", train), ("val", val)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            photo = (
                torch.randint(40, (3, height, width), generator=generator)
                + torch.tensor([20, 90, 30])[:, None, None]
            )
            lines = []
            for label, (u, v, r) in enumerate(torch.rand(2, 3, generator=generator).tolist()):
                radius = (0.1 + 0.1 * r) * min(size)
                cx, cy = (
                    label * width / 2 + radius + u * (width / 2 - 2 * radius),
                    radius + v * (height - 2 * radius),
                )
                photo[:, (x - cx) ** 2 + (y - cy) ** 2 < radius**2] = torch.tensor(
                    [230, 30 + 190 * label, 30]
                )[:, None]
                lines.append(
                    f"{label} {cx / width:.5f} {cy / height:.5f} {2 * radius / width:.5f} "
                    f"{2 * radius / height:.5f}\n"
                )
            as_image(photo.byte()).save(folder / "images" / split / f"{index}.jpg", quality=95)
            (folder / "labels" / split / f"{index}.txt").write_text("".join(lines))
    splits = "".join(f"{split}: {folder / 'images' / split}\n" for split in ("train", "val"))
    (folder / "data.yaml").write_text(f"{splits}nc: 2\nnames: [red, yellow]\n")
    return folder / "data.yaml"


def red_square(left, top, side=16, size=(96, 128)):
    """A black RGB array with one red square."""
    frame = torch.zeros(*size, 3, dtype=torch.uint8).numpy()
    frame[top : top + side, left : left + side, 0] = 255
    return frame
