"""Show what a dataset is read as, and verify its images."""

import argparse
from pathlib import Path

from ctx_tf.files import OutputFolder, local_path

_FILES = ("summary.txt", "dataset.json", "samples.jpg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, help="dataset folder, annotation file, TFRecord glob or tfds:NAME"
    )
    parser.add_argument("--images", help="folder of the images, where they lie elsewhere")
    parser.add_argument("--output_dir", help="default: runs/check-<dataset>")


def run(args: argparse.Namespace) -> None:
    from ctx_tf.data.canvas import Canvases
    from ctx_tf.data.coco_writer import encode_dataset
    from ctx_tf.data.images import verify_images
    from ctx_tf.data.readers import read_dataset
    from ctx_tf.reporting.dataset_summary import draw_sheet, pick_samples, summarize

    folder = args.output_dir and local_path(args.output_dir)
    dataset = read_dataset(args.data, args.images, log=False)
    text, labels, sheet = _FILES
    inputs = () if args.data.startswith("tfds:") else (args.data, Path(args.data, labels))
    output = OutputFolder(folder or f"runs/check-{dataset.name}", "check", _FILES, inputs)
    summary = summarize(dataset, Canvases())
    print(summary, end="\n\n", flush=True)
    output.write(labels, encode_dataset(dataset))
    output.write(text, f"{summary}\n")
    output.remove(sheet)

    examples = [example for split in dataset.splits.values() for example in split]
    verify_images(examples)
    with output.writing(sheet) as file:
        draw_sheet(pick_samples(examples), dataset.categories).save(file, "JPEG", quality=90)
    print(f"All {len(examples)} images are readable and of their stated size.")
    print(f"Wrote {text}, {labels} and {sheet} to {output.path}")
