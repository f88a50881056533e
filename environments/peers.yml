# The other ways to train an ONNX model, for `./dev bench`. Their runtime cannot share an environment with the stock one.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip=26.2.1
  - numpy=1.26.4
  - pytorch-cpu=2.8.0 # onnxruntime.training imports it
  - nomkl
  - pip:
      - onnx==1.16.2
      - onnxruntime-training-cpu==1.19.2
