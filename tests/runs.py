"""Short training runs on generated scenes."""

from ctx_tf.cli.main import main

STAGES = ("base", "prior", "mil", "add_ons", "context", "links")


def arguments(folder, *gin_files, steps=2, scenes=(12, 4), params=(), flags=()):
    steps = steps if isinstance(steps, dict) else dict.fromkeys(STAGES, steps)
    bindings = [f"generate_scenes.train={scenes[0]}", f"generate_scenes.val={scenes[1]}"]
    for stage, count in steps.items():
        bindings += [f"{stage}/Stage.epochs=0", f"{stage}/Stage.min_steps={count}"]
    return [
        "train",
        f"--model_dir={folder}",
        *(f"--gin_file={name}" for name in gin_files),
        *(f"--gin_params={binding}" for binding in [*bindings, "Loop.validations=0", *params]),
        *flags,
    ]


def train(*args, **kwargs):
    """Runs the command in this process and returns its exit status."""
    return main(arguments(*args, **kwargs))
