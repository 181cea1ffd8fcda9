"""Train a detector, or resume a stopped run. Without --data, run the demo."""

import argparse
import shlex

import ctx_tf
from ctx_tf.cli import _flags, _process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gin_file", action="append", required=True, help="a config; later ones override earlier"
    )
    parser.add_argument("--gin_params", action="append", default=[], help="a binding, applied last")
    _flags.add_data(parser, required=False)
    _flags.add_proposals(parser)
    parser.add_argument("--model_dir", help="default: runs/<gin>-<dataset>")
    parser.add_argument("--init_from", help="a model folder to start from")
    _flags.add_imports(parser)


def run(args: argparse.Namespace) -> None:
    from ctx_tf.evaluation.outputs import summary

    _process.keep_freed_memory()
    _flags.import_modules(args)
    options = {n: getattr(args, n) for n in ("images", "init_from", "proposals", "box_order")}
    model = ctx_tf.train(args.data, args.gin_file, args.gin_params, args.model_dir, **options)
    if model.metrics is not None:
        print(summary(model.metrics))
        print(_next_commands(args, shlex.quote(str(model.model_dir))))


def _next_commands(args: argparse.Namespace, folder: str) -> str:
    configs = " ".join(f"--gin_file={shlex.quote(name)}" for name in args.gin_file)
    imports = "".join(f" --imports={shlex.quote(name)}" for name in args.imports)
    images = f"{folder}/scenes" if args.data is None else "YOUR_IMAGES"
    boxes = " --proposals=THEIR_BOXES" if args.proposals else ""
    boxes += f" --box_order={args.box_order}" if args.box_order else ""
    commands = [
        f"predict --model_dir={folder} --images={images}{boxes}",
        f"export --model_dir={folder} --export_dir={folder}/export",
        *([f"train {configs} --data=YOUR_DATASET"] if args.data is None else []),
    ]
    lines = "".join(f"\n  ctx-tf {command}{imports}" for command in commands)
    return f"\nThe model is in {folder}, with some results drawn in samples.jpg. Try next:{lines}"
