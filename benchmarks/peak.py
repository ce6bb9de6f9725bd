"""The best f32 matrix-product rate that JAX reaches here."""

import json

from marin_assets.training.runtime import time_matrix_product

if __name__ == "__main__":
    print(json.dumps({"flops": max(time_matrix_product(size, "float32") for size in (1024, 2048))}))
