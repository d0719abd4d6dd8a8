"""Learns image features without labels, by momentum contrast (He et al., 2020), data-parallel.

    CPU_NUM_DEVICES=2 python examples/moco.py                  # scikit-learn's digits
    CPU_NUM_DEVICES=2 python examples/moco.py --images photos  # a subfolder for each class

Two random crops of one image should get nearer features than crops of different images. One
encoder learns that; a slowly following copy encodes the other crop, and a queue of its earlier
outputs supplies the negatives. Labels serve only to measure nearest-neighbour accuracy.
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.parallel_loader import MpDeviceLoader

FEATURES = 128
TEMPERATURE = 0.1
KEY_MOMENTUM = 0.99


def load_digits() -> tuple[Tensor, Tensor]:
    from sklearn import datasets

    digits = datasets.load_digits()
    small = torch.tensor(digits.images, dtype=torch.float32)[:, None] * (255 / 16)
    images = F.interpolate(small, size=16, mode="bilinear").to(torch.uint8)
    # Centred digits are easy for any encoder, so each lies somewhere on a larger canvas.
    images = F.pad(images, (4, 4, 4, 4))
    shifts = torch.randint(-4, 5, (len(images), 2), generator=torch.Generator().manual_seed(0))
    moved = [
        image.roll(shift.tolist(), (1, 2)) for image, shift in zip(images, shifts, strict=True)
    ]
    return torch.stack(moved).expand(-1, 3, -1, -1), torch.tensor(digits.target)


def load_folder(folder: Path, size: int) -> tuple[Tensor, Tensor]:
    """All images below `folder`. Each one's class is the folder that it is in."""
    suffixes = Image.registered_extensions().keys() - {".pdf"}
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()
    ]
    if not paths:
        sys.exit(f"there are no images in {folder}")
    images = []
    for path in paths:
        try:
            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image)
                if upright.mode.startswith("I"):  # 16 bits, which `convert` would clip.
                    upright = upright.convert("F").point(lambda value: value / 257)
                square = ImageOps.fit(upright.convert("RGB"), (size, size))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            sys.exit(f"cannot read the image {path}: {error}")
        images.append(torchvision.transforms.functional.pil_to_tensor(square))
    classes = {name: index for index, name in enumerate(sorted({path.parent for path in paths}))}
    return torch.stack(images), torch.tensor([classes[path.parent] for path in paths])


def random_view(images: Tensor) -> Tensor:
    """Zooms, turns, shifts and dims each image of a batch by its own random amounts."""

    def between(low: float, high: float) -> Tensor:
        return torch.empty(len(images)).uniform_(low, high)

    zoom, turn = between(0.75, 1.15), between(-0.25, 0.25)
    cos, sin = zoom * turn.cos(), zoom * turn.sin()
    moves = torch.stack([cos, -sin, between(-0.3, 0.3), sin, cos, between(-0.3, 0.3)], 1)
    grid = F.affine_grid(moves.view(-1, 2, 3), list(images.shape), align_corners=False)
    moved = F.grid_sample(images / 255, grid, align_corners=False)
    return moved * between(0.6, 1.4)[:, None, None, None]


def two_views(samples: list[tuple[Tensor]]) -> tuple[Tensor, Tensor]:
    images = torch.stack([image for (image,) in samples])
    return random_view(images), random_view(images)


def make_encoder(name: str) -> nn.Module:
    if name != "small":
        return torchvision.models.get_model(name, num_classes=FEATURES)
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 32, 2), (32, 64, 2), (64, 128, 2)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, FEATURES))


def from_all_ranks(own: Tensor) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.cat(parts)


class Moco(nn.Module):
    """Maps two views of a batch to the contrastive loss."""

    def __init__(self, encoder: nn.Module, queue_size: int) -> None:
        super().__init__()
        self.query_encoder = encoder
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(FEATURES, queue_size), dim=0))
        self.register_buffer("oldest", torch.zeros(1, dtype=torch.int64))

    def forward(self, query_views: Tensor, key_views: Tensor) -> Tensor:
        queries = F.normalize(self.query_encoder(query_views))
        keys = self.encode_keys(key_views)
        positive = (queries * keys).sum(1, keepdim=True)
        logits = torch.cat([positive, queries @ self.queue.clone()], 1) / TEMPERATURE
        self.enqueue(from_all_ranks(keys))
        return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))

    @torch.no_grad()
    def encode_keys(self, views: Tensor) -> Tensor:
        pairs = zip(self.key_encoder.parameters(), self.query_encoder.parameters(), strict=True)
        for slow, fast in pairs:
            slow.lerp_(fast, 1 - KEY_MOMENTUM)
        # Keys are dealt among the ranks anew, or batch norm's statistics would give the pairs away.
        views, rank, size = from_all_ranks(views), dist.get_rank(), dist.get_world_size()
        order = torch.randperm(len(views), device=views.device)
        dist.broadcast(order, src=0)
        keys = F.normalize(self.key_encoder(views[order.view(size, -1)[rank]]))
        return from_all_ranks(keys)[order.argsort().view(size, -1)[rank]]

    @torch.no_grad()
    def enqueue(self, keys: Tensor) -> None:
        size, start = self.queue.shape[1], int(self.oldest)
        self.queue[:, torch.arange(start, start + len(keys), device=keys.device) % size] = keys.T
        self.oldest[0] = (start + len(keys)) % size


@torch.no_grad()
def neighbour_accuracy(encoder: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Classifies up to 2,000 images by the nearest labelled one; 1 in 20 has its label."""
    stride = -(-len(images) // 2000)
    images, labels = images[::stride], labels[::stride]
    encoder = copy.deepcopy(encoder).eval()
    batches = (batch.to(torch_xla.device()) / 255 for batch in images.split(64))
    features = F.normalize(torch.cat([encoder(batch).cpu() for batch in batches]))
    known = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        known[(labels == label).nonzero()[::20]] = True
    nearest = (features[~known] @ features[known].T).argmax(1)
    return (labels[known][nearest] == labels[~known]).float().mean().item()


def train(local_rank: int, args: argparse.Namespace) -> None:
    dist.init_process_group("xla", init_method="xla://")
    device, rank = torch_xla.device(), dist.get_rank()
    images, labels = load_folder(args.images, args.size) if args.images else load_digits()
    batch_size = min(args.batch_size, len(images) // dist.get_world_size())
    if batch_size < 2:
        sys.exit(f"each rank needs two images, but there are only {len(images)} in {args.images}")

    torch.manual_seed(0)
    moco = Moco(make_encoder(args.encoder), args.queue_size).to(device)
    optimizer = torch.optim.AdamW(moco.query_encoder.parameters(), args.lr)
    first_epoch = 0
    if args.checkpoint.exists():
        try:
            saved = torch.load(args.checkpoint)
            moco.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            first_epoch = saved["epochs"]
        except Exception as error:
            sys.exit(f"cannot resume from {args.checkpoint} with these options: {error}")
        xm.master_print(f"resuming from {args.checkpoint} after epoch {first_epoch}")
    model = DistributedDataParallel(moco, device_ids=[0])

    dataset = TensorDataset(images)
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    batches = DataLoader(dataset, batch_size, sampler=sampler, drop_last=True, collate_fn=two_views)
    loader = MpDeviceLoader(batches, device)

    def report(when: str) -> None:
        if rank == 0 and len(labels.unique()) == 1:
            print(f"no nearest-neighbour accuracy {when}: it needs a subfolder for each class")
        elif rank == 0:
            accuracy = neighbour_accuracy(moco.query_encoder, images, labels)
            print(f"nearest-neighbour accuracy {when}: {accuracy:.1%}", flush=True)

    report("before")
    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        torch.manual_seed(1000 * epoch + rank)  # So that a resumed run draws the same views.
        total = torch.zeros((), device=device)
        for query_views, key_views in loader:
            optimizer.zero_grad()
            loss = model(query_views, key_views)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        state = {"model": moco.state_dict(), "optimizer": optimizer.state_dict()}
        xm.save(state | {"epochs": epoch + 1}, args.checkpoint)
        mean = total.item() / len(loader)
        xm.master_print(f"epoch {epoch + 1:2}/{args.epochs}  loss {mean:.4f}", flush=True)
    report("after")
    dist.destroy_process_group()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, help="a folder of images; by default, the digits")
    parser.add_argument("--size", type=int, default=64, help="of those images' sides, in pixels")
    parser.add_argument("--encoder", default="small", help="or a torchvision name, as resnet50")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
    parser.add_argument("--queue-size", type=int, default=256)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--checkpoint", type=Path, default=Path("moco.pt"), help="resumed if there")
    args = parser.parse_args()
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    return args


if __name__ == "__main__":
    torch_xla.launch(train, (parse_arguments(),))
