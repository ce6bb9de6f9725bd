"""The code hash of release 0.1, by which the records of that release are judged. What it computes must never change."""
