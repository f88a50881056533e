# Today's frameworks, the test runner and the Python linters.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip=26.2.1
  - numpy=2.1.3
  - pytorch-cpu=2.8.0
  - nomkl
  - pip:
      - onnx==1.22.0
      - onnxruntime==1.24.2
      - safetensors==0.8.0
      - keras==3.15.1
      - tensorflow-cpu==2.19.1
      - tf-keras==2.19.0
      - jax==0.9.0
      - optax==0.2.8
      - tf2onnx==1.17.0
      - transformers==5.17.0
      - accelerate==1.16.0
      - lightning==2.6.6
      - onnxscript==0.5.6
      - onnx-ir==0.1.12
      - scikit-learn==1.7.2
      - pytest==8.4.2
      - pytest-xdist==3.8.0
      - ruff==0.17.8
      - mypy==2.5.0
