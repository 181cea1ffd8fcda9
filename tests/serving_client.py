"""Requests for an export, and a process that answers them as TF Serving does: from a Session."""

import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import predict_pb2


def encode(image, format_, **options):
    buffer = io.BytesIO()
    image.save(buffer, format_, **options)
    return buffer.getvalue()


def with_orientation(orientation, endian="<"):
    """EXIF data as a phone writes it, with other tags on both sides."""
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "Maker", 0x0110: "Phone", 0x0112: orientation, 0x0131: "Camera 1.0"})
    return exif.tobytes()


def request_for(images):
    """A PredictRequest for a list of encoded images or a uint8 array [B, H, W, 3]."""
    request = predict_pb2.PredictRequest()
    decoded = isinstance(images, np.ndarray)
    request.model_spec.signature_name = "image_tensor" if decoded else "serving_default"
    request.inputs["inputs"].CopyFrom(
        tf.make_tensor_proto(images, tf.uint8 if decoded else tf.string)
    )
    return request


def arrays_of(response):
    return {name: tf.make_ndarray(proto) for name, proto in response.outputs.items()}


class Loaded:
    """An export in a fresh process, where ctx_tf cannot be imported."""

    def __init__(self, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, __file__, folder], **pipes)

    def send(self, requests, threads=1):
        """The PredictResponse to each request."""
        pickle.dump(([r.SerializeToString() for r in requests], threads), self.process.stdin)
        self.process.stdin.flush()
        answers = pickle.load(self.process.stdout)
        if isinstance(answers, str):
            raise RuntimeError(answers)
        return [predict_pb2.PredictResponse.FromString(answer) for answer in answers]

    def __call__(self, images):
        return arrays_of(*self.send([request_for(images)]))

    def megabytes(self):
        resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])
        return int(resident) / 1024

    def close(self):
        self.process.communicate()


def answer_requests(folder):
    sys.modules["ctx_tf"] = None
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def

    def answer(data):
        request = predict_pb2.PredictRequest.FromString(data)
        signature = signatures[request.model_spec.signature_name or "serving_default"]
        feeds = {signature.inputs[k].name: tf.make_ndarray(v) for k, v in request.inputs.items()}
        outputs = session.run({k: v.name for k, v in signature.outputs.items()}, feeds)
        protos = {name: tf.make_tensor_proto(array) for name, array in outputs.items()}
        return predict_pb2.PredictResponse(outputs=protos).SerializeToString()

    while sys.stdin.buffer.peek():
        requests, threads = pickle.load(sys.stdin.buffer)
        try:
            with ThreadPoolExecutor(threads) as pool:
                answers = list(pool.map(answer, requests))
        except tf.errors.OpError as error:
            answers = error.message
        pickle.dump(answers, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    answer_requests(sys.argv[1])
