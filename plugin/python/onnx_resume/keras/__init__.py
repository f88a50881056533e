"""Export from Keras and resume in it. Import this before `load_model`, to register the classes of onnx-resume."""

import keras

from onnx_resume.keras._callback import SaveRun

__all__ = ["SaveRun"]

if hasattr(keras, "ops"):  # Keras 3
    from onnx_resume.keras._graph_model import GraphModel
    from onnx_resume.keras._optimizer import ExactOptimizer, old_hard_sigmoid

    __all__ += ["ExactOptimizer", "GraphModel", "old_hard_sigmoid"]
