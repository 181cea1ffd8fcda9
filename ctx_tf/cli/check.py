"""Show what a dataset is read as, and verify its images."""

import argparse
import json
from pathlib import Path

from ctx_tf.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, help="dataset folder, annotation file, TFRecord glob or tfds:NAME"
    )
    parser.add_argument("--images", help="folder of the images, where they lie elsewhere")
    parser.add_argument("--output_dir", type=Path, help="default: runs/check-<dataset>")


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.canvas import Canvases
    from ctx_tf.data.coco_writer import dataset_to_coco
    from ctx_tf.data.images import verify_images
    from ctx_tf.data.readers import read_dataset
    from ctx_tf.reporting.dataset_summary import draw_sheet, pick_samples, summarize

    dataset = read_dataset(args.data, args.images, log=False)
    folder = (args.output_dir or Path("runs", f"check-{dataset.name}")).expanduser()
    labels, sheet = folder / "dataset.json", folder / "samples.jpg"
    _refuse_to_overwrite(labels, Path(args.data).expanduser())
    summary = summarize(dataset, Canvases())
    print(summary, end="\n\n", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "summary.txt").write_text(summary + "\n", "utf-8")
    labels.write_text(json.dumps(dataset_to_coco(dataset)))
    sheet.unlink(missing_ok=True)

    examples = [example for split in dataset.splits.values() for example in split]
    verify_images(examples)
    draw_sheet(pick_samples(examples), dataset.categories).save(sheet, quality=90)
    print(f"All {len(examples)} images are readable and of their stated size.")
    print(f"Wrote summary.txt, {labels.name} and {sheet.name} to {folder}")


def _refuse_to_overwrite(labels: Path, data: Path) -> None:
    """Only an earlier check's output, which was not also this check's input, may be replaced."""
    from ctx_tf.data.coco_writer import WRITER

    if not labels.exists():
        return
    with labels.open("rb") as stream:
        is_ours = WRITER.encode() in stream.read(200)
    is_input = data.exists() and (labels.samefile(data) or labels.parent.samefile(data))
    if is_input or not is_ours:
        raise UserError(f"This would overwrite {labels}. Choose another --output_dir.")
