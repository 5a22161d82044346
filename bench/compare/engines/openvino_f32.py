"""OpenVINO with Rollick's precision. By default it computes in bf16 on a CPU that can."""

import functools

from . import openvino

start = functools.partial(openvino.start, INFERENCE_PRECISION_HINT="f32")
