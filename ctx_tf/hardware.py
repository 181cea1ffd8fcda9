"""The devices that a run uses, and what pays on them."""

import contextlib
import ctypes
import logging
import os
import platform
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gin
import keras
import tensorflow as tf

from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)

_BFLOAT16_FROM = (8, 0)
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


@dataclass(frozen=True)
class Hardware:
    strategy: tf.distribute.Strategy
    on_gpu: bool = False
    xla: bool = False
    """Whether training steps are compiled."""
    is_chief: bool = True
    """Only the chief writes."""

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


@gin.configurable
def choose_hardware(
    xla: bool | None = None, mixed_precision: bool | None = None, cpu_replicas: int = 1
) -> Hardware:
    """All visible GPUs, on all the machines of TF_CONFIG if it is set; else the CPU.

    Args:
        xla: By default on for GPUs. On a CPU, plain graphs train faster.
        mixed_precision: bfloat16, by default on where every GPU has it.
        cpu_replicas: Split the CPU into logical devices, to try out a multi-GPU run without one.
    """
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and has_unused_card():
        logger.warning(
            "This machine has an NVIDIA card that TensorFlow cannot use, so the run is on the CPU."
            " Install CUDA with `pip install '.[gpu]'`, and check CUDA_VISIBLE_DEVICES."
        )
    if mixed_precision is None:
        details = map(tf.config.experimental.get_device_details, gpus)
        levels = [detail.get("compute_capability", (0, 0)) for detail in details]
        mixed_precision = bool(levels) and min(levels) >= _BFLOAT16_FROM
    keras.config.set_dtype_policy("mixed_bfloat16" if mixed_precision else "float32")

    xla = bool(gpus) if xla is None else xla
    if not gpus:
        _keep_freed_memory()
    if not gpus and not xla:
        # Otherwise threads race to add up the gradient of crop_and_resize, and no two runs agree.
        tf.config.experimental.enable_op_determinism()

    is_chief = True
    if os.environ.get("TF_CONFIG"):
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        is_chief = strategy.extended.should_checkpoint
    elif gpus:
        strategy = tf.distribute.MirroredStrategy()
    elif cpu_replicas > 1:
        split = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], split)
        strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
    else:
        strategy = tf.distribute.get_strategy()
    # Every batch is full. Allowing for short ones would cost the replicas their static batch size.
    strategy.extended.experimental_enable_get_next_as_optional = False
    hardware = Hardware(strategy, bool(gpus), xla, is_chief)
    logger.info("Running on %d %s replica(s).", hardware.replicas, "GPU" if gpus else "CPU")
    return hardware


def _keep_freed_memory() -> None:
    """Has glibc reuse large blocks, where it would map and fault in each tensor's pages anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30), (_M_TOP_PAD, 2**26):
            ctypes.CDLL(None).mallopt(option, value)


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Turns TensorFlow's errors about the machines into messages."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            "Out of memory or disk space. Nothing saved is lost. A smaller Stage.batch_size takes"
            f" less memory.\n{error.message.strip()[-300:]}"
        ) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if not os.environ.get("TF_CONFIG"):
            raise
        raise UserError("Lost contact with another worker. Restart all to resume.") from error


def has_unused_card(devices: Path = Path("/dev")) -> bool:
    """Whether the NVIDIA driver shows a card."""
    return any(devices.glob("nvidia[0-9]*"))
