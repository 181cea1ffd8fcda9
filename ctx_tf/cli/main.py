"""The `ctx-tf` command: finds the subcommands, runs one and reports what went wrong."""

import argparse
import importlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ctx_tf.cli
from ctx_tf.cli import _process
from ctx_tf.errors import UserError, own_message

ENVIRONMENT_DEFAULTS = {
    "KERAS_BACKEND": "tensorflow",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "GRPC_VERBOSITY": "ERROR",
}


def build_parser() -> argparse.ArgumentParser:
    """A parser with a subcommand for each public module of `ctx_tf.cli` that has a `run`."""
    parser = argparse.ArgumentParser(prog="ctx-tf", description=ctx_tf.__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(ctx_tf.cli.__path__):
        if name.startswith("_"):
            continue
        module = importlib.import_module(f"ctx_tf.cli.{name}")
        if hasattr(module, "run"):
            command = commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Prints our messages above any progress bar, and keeps them from absl's root handler."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    logger = logging.getLogger("ctx_tf")
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.INFO)
    logger.propagate, logger.handlers = False, [logging.StreamHandler()]
    try:
        with logging_redirect_tqdm([logger]):
            yield
    finally:
        logger.setLevel(level)
        logger.propagate, logger.handlers = propagate, handlers


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return own_message(error)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names and returns its exit status."""
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    _process.quieten_tensorflow()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = build_parser().parse_args(argv)
        with _logging_to_stderr():
            args.run(args)
    except (UserError, OSError) as error:
        print(f"Error: {_describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
