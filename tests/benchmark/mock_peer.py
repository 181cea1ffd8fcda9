"""A worker whose figures are given, and which notes each call in a file."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from ctx_tf.benchmark.worker import Case, serve


def given(values, diary, name, images=None):
    def call(turn):
        print("{ chatter that is no reply")
        with Path(diary).open("a") as file:
            file.write(f"{name}{turn} ")
        return values[turn]

    facts = {"pid": os.getpid(), "images": images, "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
    return Case(call, facts, warm_ups=1, divisor=2, measures_itself=True)


def refusing(gpu=False):
    raise RuntimeError(f"Sees {os.environ['CUDA_VISIBLE_DEVICES'] or 'none'}.\nMore.")


if __name__ == "__main__":
    print("A library's greeting.", flush=True)
    cases = {"given": given, "refusing": refusing, "dying": lambda: os._exit(3)}
    serve(cases, {"ours" if "ours" in sys.argv else "peer": "1.0"}, lambda: None)
