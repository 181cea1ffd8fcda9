"""Pretrained weights, from the Hugging Face hub or a local safetensors file."""

import huggingface_hub
import safetensors.numpy
from numpy.typing import NDArray

from ctx_tf.errors import UserError
from ctx_tf.files import local_path

WEIGHTS_FILE = "model.safetensors"
REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
"""What our defaults mean where no revision is named, so that one download serves every command."""


def read_weights(source: str) -> dict[str, NDArray]:
    """The tensors of a `.safetensors` file, or of the hub model "owner/name[@revision]"."""
    path = source if source.endswith(".safetensors") else _download(source)
    try:
        return safetensors.numpy.load_file(local_path(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read pretrained weights from {path}: {error}") from error


def _download(source: str) -> str:
    name, _, revision = source.partition("@")
    pinned = revision or REVISIONS.get(name)
    try:
        # A download contacts the hub even with `local_files_only`, to build its user agent.
        kept = huggingface_hub.try_to_load_from_cache(name, WEIGHTS_FILE, revision=pinned)
        if isinstance(kept, str):
            return kept
        return str(huggingface_hub.hf_hub_download(name, WEIGHTS_FILE, revision=pinned))
    except Exception as error:  # The hub client raises its own, HTTP and OS errors alike.
        raise UserError(
            f"Cannot download the weights {source!r} from the Hugging Face hub:"
            f" {str(error).strip().splitlines()[0]}\nCheck the name and the connection, or set"
            " that part's `pretrained` to a local .safetensors file."
        ) from error
