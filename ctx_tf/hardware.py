"""The devices that a run uses, and what pays on them."""

import contextlib
import logging
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import gin
import tensorflow as tf
from tensorflow.python.framework import config as tf_config
from tensorflow.python.util import _pywrap_util_port

from ctx_tf import processor
from ctx_tf.cuda import has_card
from ctx_tf.errors import UserError
from ctx_tf.settings import Count

logger = logging.getLogger(__name__)

_BFLOAT16_FROM = (8, 0)
_OUT_OF_MEMORY = re.compile(r"(Out of memory|OOM when|Dst tensor is not initialized).{0,200}")
"""Tuning a convolution and copying to a full card fail as unknown and internal errors."""


@dataclass(frozen=True)
class Hardware:
    strategy: tf.distribute.Strategy
    on_gpu: bool = False
    xla: bool = False
    """Whether passes are compiled."""
    dtype_policy: str = "float32"
    batch_size: int = 1
    """Images a replica, outside training steps."""
    is_chief: bool = True
    """Only the chief writes."""
    int8: bool = False
    """Whether training runs frozen trunks in int8."""

    def __post_init__(self) -> None:
        _refuse_slow_onednn()

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def global_batch(self, wanted: int) -> int:
        return -(-wanted // self.replicas) * self.replicas

    def agree(self, state: str) -> None:
        """Waits for the other workers, and checks that all are in the same state."""
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return
        mine = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([zlib.crc32(state.encode())], tf.int64)
        )
        if len(set(self.strategy.gather(mine, axis=0).numpy())) > 1:
            raise UserError(
                "The workers disagree about the run. Give all the same command and data, and a"
                " --model_dir on a file system that they share."
            )

    @contextlib.contextmanager
    def reproducible(self) -> Iterator[None]:
        """Without this a CPU's threads race to add up crop_and_resize's gradient."""
        if self.on_gpu or self.xla or tf_config.is_op_determinism_enabled():
            yield
            return
        tf_config.enable_op_determinism()
        try:
            yield
        finally:
            tf_config.disable_op_determinism()


@gin.configurable(denylist=["training"])
def choose_hardware(
    training: bool = True,
    xla: bool | None = None,
    mixed_precision: bool | None = None,
    cpu_replicas: Count = 1,
    batch_size: Count | None = None,
    int8: bool = True,
) -> Hardware:
    """All visible GPUs, in training on all the machines of TF_CONFIG if it is set; else the CPU.

    Args:
        xla: By default on for GPUs. On a CPU, plain graphs are faster.
        mixed_precision: bfloat16. By default on in training, where every device is faster with it.
        cpu_replicas: Split the CPU into logical devices, to try out a multi-GPU run without one.
        batch_size: Images a device when predicting and scoring. By default 8 on a GPU, else 1.
        int8: In training on a CPU, run the frozen pretrained trunks in int8.
    """
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus and has_card():
        logger.warning(
            "This machine has an NVIDIA card that TensorFlow cannot use, so the run is on the CPU."
            " Install CUDA with `pip install '.[gpu]'`, and check CUDA_VISIBLE_DEVICES."
        )
    if mixed_precision is None:
        details = map(tf.config.experimental.get_device_details, gpus)
        levels = [detail.get("compute_capability", (0, 0)) for detail in details]
        has_it = min(levels) >= _BFLOAT16_FROM if gpus else processor.has_fast_bfloat16()
        mixed_precision = training and has_it

    is_chief = True
    if training and os.environ.get("TF_CONFIG"):
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        is_chief = strategy.extended.should_checkpoint
    elif len(gpus) > 1:
        strategy = tf.distribute.MirroredStrategy()
    elif cpu_replicas > 1:
        split = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], split)
        strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
    else:
        strategy = tf.distribute.get_strategy()
    if strategy is not tf.distribute.get_strategy():
        # Every batch is full. Allowing for short ones would cost the static batch size.
        strategy.extended.experimental_enable_get_next_as_optional = False
    policy = "mixed_bfloat16" if mixed_precision else "float32"
    xla, batch_size = bool(gpus) if xla is None else xla, batch_size or (8 if gpus else 1)
    return Hardware(strategy, bool(gpus), xla, policy, batch_size, is_chief, int8 and not gpus)


def _refuse_slow_onednn() -> None:
    """Importing ctx_tf turns it off, which has no effect if TensorFlow was imported first."""
    is_too_late = (
        os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0" and _pywrap_util_port.IsMklEnabled()
    )
    if is_too_late and processor.has_slow_onednn() and not tf.config.get_visible_devices("GPU"):
        raise UserError(
            "TensorFlow's oneDNN kernels are on, and without AVX-512 they are about 1,000 times too"
            " slow. Import ctx_tf before TensorFlow and Keras, or start Python with"
            " TF_ENABLE_ONEDNN_OPTS=0."
        )


@contextlib.contextmanager
def explained_failures(setting: str) -> Iterator[None]:
    """Turns TensorFlow's errors about the machines into messages. `setting` is a batch size."""
    try:
        yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if not os.environ.get("TF_CONFIG"):
            raise
        raise UserError("Lost contact with another worker. Restart all to resume.") from error
    except tf.errors.OpError as error:
        cause = _OUT_OF_MEMORY.search(error.message)
        if not cause and not isinstance(error, tf.errors.ResourceExhaustedError):
            raise
        raise UserError(
            f"Out of memory or disk space. Nothing saved is lost. A lower {setting} takes less"
            f" memory.\n{cause[0] if cause else error.message.strip()[-200:]}"
        ) from error
