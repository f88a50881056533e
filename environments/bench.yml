# For `./dev bench`: PyTorch as most people install it, from PyPI with MKL and oneDNN. Its CUDA libraries make it 6 GB.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip=26.2.1
  - time=1.9
  - pip:
      - numpy==2.5.4
      - torch==2.16.0
      - torchvision==0.29.2
      - transformers==5.27.1
      - keras==3.16.0
      - onnx==1.24.0
      - onnxruntime==1.32.0
      - onnxsim==0.8.1
      - safetensors==0.8.0
