load_from:
  - python_module: marin_assets.definitions
