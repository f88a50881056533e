# TensorFlow 2.13 with Keras 2, its legacy optimizers and Addons. The tests run it to write real checkpoints.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip=26.2.1
  - pip:
      - tensorflow-cpu==2.13.1
      - tensorflow-addons==0.21.0
