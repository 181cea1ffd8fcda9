"""Show what a dataset is read as, and verify its images."""

import argparse
from pathlib import Path

from ctx_tf.errors import UserError
from ctx_tf.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, help="dataset folder, annotation file, TFRecord glob or tfds:NAME"
    )
    parser.add_argument("--images", help="folder of the images, where they lie elsewhere")
    parser.add_argument("--output_dir", type=Path, help="default: runs/check-<dataset>")


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.canvas import Canvases
    from ctx_tf.data.coco_writer import encode_dataset
    from ctx_tf.data.images import verify_images
    from ctx_tf.data.readers import read_dataset
    from ctx_tf.reporting.dataset_summary import draw_sheet, pick_samples, summarize

    dataset = read_dataset(args.data, args.images, log=False)
    folder = (args.output_dir or Path("runs", f"check-{dataset.name}")).expanduser()
    labels, text, sheet = (folder / name for name in ("dataset.json", "summary.txt", "samples.jpg"))
    _refuse_to_overwrite((labels, text, sheet), Path(args.data).expanduser())
    summary = summarize(dataset, Canvases())
    print(summary, end="\n\n", flush=True)
    write_atomically(labels, encode_dataset(dataset))
    write_atomically(text, f"{summary}\n".encode())
    sheet.unlink(missing_ok=True)

    examples = [example for split in dataset.splits.values() for example in split]
    verify_images(examples)
    draw_sheet(pick_samples(examples), dataset.categories).save(sheet, quality=90)
    print(f"All {len(examples)} images are readable and of their stated size.")
    print(f"Wrote {text.name}, {labels.name} and {sheet.name} to {folder}")


def _refuse_to_overwrite(outputs: tuple[Path, ...], data: Path) -> None:
    """Only an earlier check's output, which was not also this check's input, may be replaced."""
    from ctx_tf.data.coco_writer import WRITER

    labels, summary, _ = outputs
    if not (taken := [path for path in outputs if path.exists()]):
        return
    if labels in taken and summary in taken:
        with labels.open("rb") as stream:
            is_ours = WRITER.encode() in stream.read(200)
        if is_ours and data.resolve() not in (labels.resolve(), labels.parent.resolve()):
            return
    raise UserError(f"This would overwrite {taken[0]}. Choose another --output_dir.")
