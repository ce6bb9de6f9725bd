"""What a run says that it is doing, so that a watchdog outside of its process can tell a hang. This imports no JAX."""

import enum


class Activity(enum.StrEnum):
    START_UP = "start-up"
    COMPILATION = "compilation"
    SAMPLING = "sampling"
    NORMS = "norms"
    STEP = "step"
    PROFILE = "profile"
    VALIDATION = "validation"
    TASKS = "evaluation"
    SAVE = "save"
    EXPORT = "export"
    DONE = "done"
