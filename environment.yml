# From a checkout: conda env create -f environment.yml. For CUDA 12, change cu13 to cu12.
name: gpu_mte
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - ".[cu13,dask,demo,plot]"
      - cuml-cu13  # For the notebook.
