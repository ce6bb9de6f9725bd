"""How many cores a worker may keep busy."""

import math
import os

from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import machine_cores


def usable_cores(job: Job) -> int:
    """A pod sees all cores of its node, but without `cpu` it has asked for one. A TPU's host is the job's alone.

    Slurm may grant more, by the cluster's `options` or with GPUs.
    """
    shares_a_node = job.rank.is_on_cluster and job.resources.platform != "tpu"
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK") or 1) if shares_a_node else machine_cores()
    return min(math.ceil(job.resources.cpu or granted), machine_cores())


def limit_tokenizer_threads(job: Job) -> None:
    """This must come before the first text is encoded, when the tokenizers start a thread for each core they see."""
    if job.rank.is_on_cluster:
        os.environ.setdefault("RAYON_NUM_THREADS", str(usable_cores(job)))
