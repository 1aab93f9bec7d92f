name: sare
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - ipykernel
  - jupyter-book>=1.0.4,<2
  - jupytext
  - papermill
  - numba
  - numpy
  - pandas
  - pyarrow
  - scikit-learn
  - seaborn
  # torch, transformers and the rest come from PyPI, as they do for `make`.
  - pip:
      - --constraint constraints.txt
      - --editable .
