"""Imports every part, so that gin files and saved descriptions can name its class."""

import ctx_tf.models.contexts.local_scene
import ctx_tf.models.contexts.neighbourhood
import ctx_tf.models.contexts.person
import ctx_tf.models.heads.classic
import ctx_tf.models.necks
import ctx_tf.models.proposals.detr
import ctx_tf.models.proposals.rpn
import ctx_tf.models.trunks.classic  # noqa: F401
