# The libraries whose checkpoints we read, for `./dev test --all`. ONNX Runtime Training cannot share an environment
# with the stock runtime, and it needs NumPy 1.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip=26.2.1
  - numpy=1.26.4
  - pytorch-cpu=2.8.0
  - torchvision=0.24.0=cpu*
  - nomkl
  - pip:
      - numpy==1.26.4
      - onnx==1.16.2
      - onnxruntime-training-cpu==1.19.2
      - accelerate==1.16.0
      - bitsandbytes==0.50.2
      - deepspeed==0.20.4
      - mmengine-lite==0.10.7
      - opencv-python-headless==4.11.0.86 # MMEngine imports these two
      - matplotlib==3.10.7
      - stable-baselines3==2.9.2
      - timm==1.0.32
      - transformers==5.27.1
