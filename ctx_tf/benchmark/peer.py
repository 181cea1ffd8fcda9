"""The worker for torchvision and Ultralytics. It runs as a script, in an environment of its own."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import worker
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d
from worker import Case

CLASSES = 80
CANDIDATES = 300
"""The (box, class) pairs an image that reach the score floor and enter NMS."""


def _model(
    size: list[int] | None, gpu: bool, frozen: bool = False, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """`fasterrcnn_resnet50_fpn` as it is built for its pretrained weights, and facts about it."""
    if gpu and not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU.")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    trunk = resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=None,
        norm_layer=FrozenBatchNorm2d,
        trainable_layers=0 if frozen else 3,
    )
    for name, module in trunk.named_modules():
        if name.endswith("bn3"):
            module.weight.fill_(0.2)  # At 1, activations explode and the proposals collapse.
    if size:
        options |= {"min_size": min(size), "max_size": max(size)}
    model = FasterRCNN(trunk, 1 + CLASSES, **options)
    weights = sum(weight.numel() for weight in model.parameters())
    facts = {"million weights": round(weights / 1e6, 1), "classes": CLASSES}
    return model.to(_device(gpu), memory_format=torch.channels_last), facts


def _device(gpu: bool) -> str:
    return "cuda" if gpu else "cpu"


def _files(folder: str, count: int) -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(folder).glob("*.jpg"))[:count]]


def _decode(content: bytes) -> Any:
    encoded = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return torchvision.io.decode_jpeg(encoded, torchvision.io.ImageReadMode.RGB)


def _detecting(
    batches: list[Callable[[], list[Any]]], size: list[int] | None, gpu: bool, bfloat16: bool
) -> Case:
    """Detects in each batch in turn, under a score floor that CANDIDATES pairs an image reach."""
    model, facts = _model(size, gpu)
    model.eval()

    def detect(batch: Callable[[], list[Any]]) -> list[dict[str, Any]]:
        with torch.inference_mode(), torch.autocast(_device(gpu), torch.bfloat16, bfloat16):
            found = model([image.to(_device(gpu)) / 255 for image in batch()])
            return [{name: x.cpu() for name, x in image.items()} for image in found]

    logits, floors = list[Any](), []
    predictor = model.roi_heads.box_predictor
    with predictor.register_forward_hook(lambda _, __, outputs: logits.append(outputs[0])):
        for batch in batches:
            count = len(detect(batch))
            scores = logits[-1].float().softmax(-1)[:, 1:].flatten()
            floors.append(float(scores.topk(CANDIDATES * count + 1).values[-1]))
    facts["proposals"] = min(map(len, logits)) // count

    def call(turn: int) -> None:
        model.roi_heads.score_thresh = floors[turn % len(batches)]
        facts["detections"] = len(detect(batches[turn % len(batches)])[0]["scores"])

    return Case(call, facts, warm_ups=1)


def inference(images: str, size: list[int], batch: int, gpu: bool, bfloat16: bool) -> Case:
    pixels = [_decode(content) for content in _files(images, batch)]
    return _detecting([lambda: pixels], size, gpu, bfloat16)


def jpeg(images: str, size: list[int] | None) -> Case:
    def decoding(content: bytes) -> Callable[[], list[Any]]:
        return lambda: [_decode(content)]

    files = _files(images, worker.PHOTOS_IN_TURN)
    return _detecting(list(map(decoding, files)), size, gpu=False, bfloat16=False)


def yolo(images: str, size: list[int], name: str) -> Case:
    """Ultralytics' own `predict`. With random weights no box reaches its NMS, which flatters it."""
    threads, settings = torch.get_num_threads(), tempfile.mkdtemp(dir=Path(images).parent)
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": settings}
    import cv2
    import ultralytics

    model, files = ultralytics.YOLO(f"{name}.yaml"), _files(images, worker.PHOTOS_IN_TURN)
    weights = round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1)

    def call(turn: int) -> None:
        pixels = cv2.imdecode(np.frombuffer(files[turn % len(files)], np.uint8), cv2.IMREAD_COLOR)
        model.predict(pixels, imgsz=size, rect=False, device="cpu", verbose=False)

    call(0)
    torch.set_num_threads(threads)  # Its first call leaves one core unused.
    return Case(call, {"million weights": weights, "ultralytics": ultralytics.__version__})


def step(
    images: str,
    size: list[int] | None,
    batch: int,
    gpu: bool = False,
    bfloat16: bool = False,
    frozen: bool = False,
    proposals: int = 2000,
) -> Case:
    """A step of SGD with momentum on decoded images, in seconds an image."""
    counts = {"rpn_pre_nms_top_n_train": proposals, "rpn_post_nms_top_n_train": proposals}
    (model, facts), device = _model(size, gpu, frozen, **counts), _device(gpu)
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(learning, 1e-4, momentum=0.9, weight_decay=1e-4)
    pixels = [_decode(content) for content in _files(images, batch)]
    labels = json.loads(Path(images, worker.LABELS_FILE).read_text())
    targets = []
    for image in labels["images"][:batch]:
        rows = [row["bbox"] for row in labels["annotations"] if row["image_id"] == image["id"]]
        boxes = torch.tensor(rows, dtype=torch.float32, device=device).reshape(-1, 4)
        classes = torch.arange(len(boxes), device=device) % CLASSES + 1
        boxes = torchvision.ops.box_convert(boxes, "xywh", "xyxy")
        targets.append({"boxes": boxes, "labels": classes})
    model.roi_heads.box_predictor.register_forward_hook(
        lambda _, __, outputs: facts.update({"sampled boxes": len(outputs[0]) // batch})
    )

    def call(_: int) -> None:
        with torch.autocast(device, torch.bfloat16, bfloat16):
            loss: Any = sum(model([image.to(device) / 255 for image in pixels], targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not loss.isfinite().item():  # Reading it waits for all that the GPU has queued.
            raise RuntimeError("The peer's loss is not finite.")

    return Case(call, facts, warm_ups=3 if gpu else 1, divisor=batch)


def pool() -> Case:
    height, width, channels = worker.POOL_MAP
    maps = torch.randn(1, channels, height, width)
    boxes = [torch.tensor(worker.seeded_boxes(worker.POOL_BOXES))]

    @torch.inference_mode()
    def call(_: int) -> None:
        torchvision.ops.roi_align(maps, boxes, 7, 1 / worker.POOL_STRIDE, 2, aligned=True)

    return Case(call)


if __name__ == "__main__":
    worker.serve(
        {case.__name__: case for case in (inference, jpeg, yolo, step, pool)},
        {"torch": torch.__version__, "torchvision": torchvision.__version__},
        lambda: torch.cuda.max_memory_allocated() or None,
    )
