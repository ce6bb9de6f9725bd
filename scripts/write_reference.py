"""Write the manual's reference from the docstrings and the commands' help. `make reference` runs this.

The pages are committed, so that they can be read in the repository, and a test checks that they are current. They show
no type annotations, because each version of Python prints those in its own way.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any

import click

import marin_assets
from marin_assets import compat, layers
from marin_assets.cli import commands
from marin_assets.cli.options import CLUSTER_OPTIONS

DOCS = Path(__file__).resolve().parent.parent / "docs"
NOTICE = "<!-- `make reference` writes everything below from the source. Edit the docstrings, not this text. -->"
WIDTH = 88  # Of a signature, so that it fits the site's column.


@dataclass(frozen=True)
class Topic:
    """A page of the reference. In `introduction`, links start from docs/."""

    page: str
    title: str
    introduction: str
    names: str


TOPICS = [
    Topic(
        "handles",
        "Handles and runs",
        "A handle describes an artifact, and a run builds it. The guides are [Running](running.md#scripts), "
        "[Your own steps](artifacts.md#your-own-steps), "
        "[Metrics, checks and shards](artifacts.md#metrics-checks-and-shards), [Automation](automation.md), "
        "[Dagster](dagster.md#in-your-own-project) and [Deploying](deploying.md#tpu-vms).",
        "ArtifactStep Checkpoint LevanterCheckpoint StepRunner StepRunner.run lower step StepContext StepContext.log "
        "StepContext.progress StepContext.check adopt automate dagster_definitions ExperimentComponent "
        "TpuVmRunLauncher MarinError",
    ),
    Topic(
        "resources",
        "Resources",
        "These say which hardware a step runs on, and how its devices share the work. "
        "The guide is [Devices](devices.md).",
        "ResourceConfig ResourceConfig.with_cpu ResourceConfig.with_gpu ResourceConfig.with_tpu "
        "ResourceConfig.with_device MeshConfig",
    ),
    Topic(
        "data",
        "Data",
        "These download text and turn it into tokens. The guides are [Data](data.md), "
        "[Chats and preference pairs](chats.md) and [Coming from Marin](from-marin.md#keeping-your-token-caches). "
        "`marin_tokenizer` names Marin's own tokenizer.",
        "hf_download tokenized tokenized_chats tokenized_preferences pretokenized train_tokenizer TokenizedCache "
        "TokenizedCache.open TokenizedCache.mask TokenizedCache.text marin_tokenizer",
    ),
    Topic(
        "curation",
        "Curation and speech",
        "These turn web pages, raw text and audio into documents to train on. The guides are [Curation](curation.md) "
        "and [Speech](templates.md#speech).",
        "extract_text normalize_text map_documents filter_documents filter_language filter_quality mask_pii "
        "deduplicate decontaminate split_documents keep_top label_documents train_classifier score_documents "
        "encode_audio transcribe",
    ),
    Topic(
        "training",
        "Training",
        "These train a model, and say how. The guides are [Training](training.md) and "
        "[Post-training](post-training.md).",
        "train_lm train_dpo train_grpo LoraConfig AdamConfig MuonConfig CustomOptimizer CustomObjective FrozenModel",
    ),
    Topic(
        "research",
        "Research",
        "These vary and compare runs, and load their results. The guides are [Branches](branches.md), "
        "[Sweeps and averages](sweeps.md), [Scaling laws](scaling.md) and [Notebooks](notebooks.md). The last two "
        "list the members of a fitted law and of a loaded model.",
        "checkpoint_at branch sweep best_checkpoint average_checkpoints scaling_suite fit_scaling_law load_model "
        "load_documents load_metrics",
    ),
    Topic(
        "models",
        "Models",
        "Each family of models has a config class, and a preset such as `llama_nano` is a config of a given size. "
        "The guide is [Models](models.md).",
        "LlamaConfig Qwen2Config Qwen3Config Qwen3MoeConfig Gemma3Config MistralConfig Olmo2Config Gpt2Config "
        "GrugConfig DeepSeekConfig YarnRopeScaling LinearRopeScaling Llama3RopeScaling CustomModel llama_nano "
        "llama_30m llama_75m llama_150m llama_300m llama_1b llama_8b grug_30m",
    ),
    Topic(
        "evaluation",
        "Evaluation",
        "These score a model or have it write text. The guide is [Evaluation and generation](evaluation.md).",
        "perplexity evaluate EvalConfig generate speedrun leaderboard",
    ),
    Topic(
        "layers",
        "Layers",
        "`marin_assets.layers` has parts for [your own model](models.md#your-own-model).",
        " ".join(layers.__all__),
    ),
    Topic(
        "compat",
        "Marin's older names",
        "`marin_assets.compat` has the names that Marin's older scripts use. "
        "The guide is [Coming from Marin](from-marin.md).",
        " ".join(compat.__all__),
    ),
]


def find(topic: Topic, name: str) -> Any:
    value: Any = {"layers": layers, "compat": compat}.get(topic.page, marin_assets)
    for part in name.split("."):
        value = getattr(value, part)
    return value


def escaped(text: str) -> str:
    """A docstring's prose, in which only backticks are Markdown."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"([*\\])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def one_line(text: str) -> str:
    return escaped(" ".join(text.split()))


def fenced(code: str, language: str = "python") -> str:
    return f"```{language}\n{code.strip()}\n```"


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def call(name: str, arguments: list[str]) -> str:
    """On one line if it fits, and else with as many arguments on each as do."""
    if len(line := f"{name}({', '.join(arguments)})") <= WIDTH:
        return line
    lines = ["   "]
    for argument in arguments:
        if len(lines[-1]) + len(argument) + 2 > WIDTH:
            lines.append("   ")
        lines[-1] += f" {argument},"
    return "\n".join([f"{name}(", *lines, ")"])


def signature(name: str, value: Any) -> str:
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    arguments = [str(each.replace(annotation=each.empty)) for each in parameters]
    kinds = [each.kind for each in parameters]
    if Parameter.KEYWORD_ONLY in kinds and Parameter.VAR_POSITIONAL not in kinds:
        arguments.insert(kinds.index(Parameter.KEYWORD_ONLY), "*")
    if Parameter.POSITIONAL_ONLY in kinds:
        arguments.insert(kinds.count(Parameter.POSITIONAL_ONLY), "/")
    return call(name, arguments)


def sections(value: Any) -> dict[str, str]:
    """The parts of a docstring by their titles. The text before the first is under ""."""
    text, *rest = re.split(r"^([A-Z][a-z]+):\n", inspect.cleandoc(value.__doc__), flags=re.MULTILINE)
    titled = zip(rest[::2], rest[1::2], strict=True)
    return {"": text.strip()} | {title: textwrap.dedent(body).strip() for title, body in titled}


def entries(section: str) -> dict[str, str]:
    return dict(re.findall(r"^(\S+): (.*(?:\n .*)*)", section, re.MULTILINE))


def entry_list(section: str, owner: Any) -> str:
    # Most steps take these same options, and the reader needs them once.
    reading = entries(sections(marin_assets.tokenized)["Args"])["**reading"]
    lines = []
    for name, text in entries(section).items():
        first, *options = re.split(r"\n +- ", text)
        if text == reading and owner is not marin_assets.tokenized:
            lines.append(f"- `{name}`: {one_line(first)} The options are those of [`tokenized`](data.md#tokenized).")
        else:
            lines += [f"- `{name}`: {one_line(first)}", *(f"    - {one_line(option)}" for option in options)]
    return "\n".join(lines)


def describe(name: str, value: Any) -> Iterator[str]:
    """The paragraphs about one public name."""
    yield f"{'###' if '.' in name else '##'} `{name}`"
    if isinstance(value, str):
        yield fenced(f"{name} = {value!r}")
    elif not callable(value):
        parameters = inspect.signature(type(value)).parameters.items()
        chosen = [f"{key}={getattr(value, key)!r}" for key, each in parameters if getattr(value, key) != each.default]
        yield fenced(call(f"{name} = {type(value).__name__}", chosen))
    elif is_alias(name, value):
        yield f"Another name for [`{value.__name__}`](#{anchor(value.__name__)})."
    else:
        yield from describe_callable(name, value)


def describe_callable(name: str, value: Any) -> Iterator[str]:
    parts = sections(value)
    if name not in ("Checkpoint", "MarinError", "ExperimentComponent"):  # A user never calls these.
        yield fenced(signature(name, value))
    yield escaped(parts.pop(""))
    for title, body in parts.items():
        if title in ("Args", "Raises"):
            yield from ("**Arguments**" if title == "Args" else "**Raises**", entry_list(body, value))
        elif title == "Example":
            yield from ("**Example**", fenced(body))
        else:
            yield f"**{title}:** {escaped(body)}"


def is_alias(name: str, value: Any) -> bool:
    return value.__name__ != name.rpartition(".")[2]


def summary(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"The Hub id `{value}`."
    if not callable(value):
        return f"A `{type(value).__name__}` with {value.num_layers} layers of width {value.hidden_dim:,}."
    if is_alias(name, value):
        return f"Another name for `{value.__name__}`."
    return re.split(r"(?<=\.) (?=[A-Z`])", one_line(sections(value)[""]))[0]


def topic_page(topic: Topic) -> Iterator[str]:
    yield from (f"# Reference: {topic.title}", NOTICE, topic.introduction.replace("](", "](../"))
    yield "The examples may use the handles that [the API reference](../api.md) takes as given."
    for name in topic.names.split():
        yield from describe(name, find(topic, name))


def overview() -> Iterator[str]:
    """api.md, which keeps the text that stands above its notice."""
    yield from ((DOCS / "api.md").read_text().partition(NOTICE)[0].strip(), NOTICE)
    for topic in TOPICS:
        rows = [
            f"| [`{name}`](reference/{topic.page}.md#{anchor(name)}) | {summary(name, find(topic, name))} |"
            for name in topic.names.split()
        ]
        yield from (f"## {topic.title}", topic.introduction, "\n".join(["| Name | Summary |", "|---|---|", *rows]))


def option_line(option: click.Option, context: click.Context) -> str:
    spelling, _ = option.get_help_record(context) or ("", "")
    extra = option.get_help_extra(context)
    sentences = [
        one_line(option.help or ""),
        f"The default is `{extra['default']}`." if "default" in extra else "",
        f"The range is `{extra['range']}`." if "range" in extra else "",
    ]
    return f"- `{spelling.removesuffix(' RANGE')}`: {' '.join(filter(None, sentences))}"


def describe_command(command: click.Command, parent: click.Context) -> Iterator[str]:
    context = click.Context(command, parent, command.name)
    yield f"{'##' if parent.command is commands else '###'} `{context.command_path.partition(' ')[2]}`"
    yield fenced(" ".join([context.command_path, *command.collect_usage_pieces(context)]), "text")
    yield escaped(inspect.cleandoc(command.help or ""))
    options = [each for each in command.params if isinstance(each, click.Option) and each not in CLUSTER_OPTIONS]
    yield "\n".join(option_line(option, context) for option in options if not option.hidden)
    for child in command.commands.values() if isinstance(command, click.Group) else ():
        yield from describe_command(child, context)


def command_page() -> Iterator[str]:
    context = click.Context(commands, info_name="marin-assets")
    yield from ("# Reference: Command line", NOTICE, escaped(inspect.cleandoc(commands.help or "")))
    yield (
        "The guide is [Running](../running.md). `marin-assets --version` prints the version, and `--help` after a "
        "command prints what this page says of it. Every command but `new` and `cluster list` also takes these options:"
    )
    yield "\n".join(option_line(option, context) for option in CLUSTER_OPTIONS)
    for command in commands.commands.values():
        yield from describe_command(command, context)


def pages() -> dict[Path, str]:
    paragraphs = {"api": overview(), "reference/commands": command_page()}
    paragraphs |= {f"reference/{topic.page}": topic_page(topic) for topic in TOPICS}
    return {DOCS / f"{page}.md": "\n\n".join(filter(None, texts)) + "\n" for page, texts in paragraphs.items()}


def main() -> None:
    listed = {name for topic in TOPICS for name in topic.names.split()}
    if missing := sorted(set(dir(marin_assets)) - listed):
        raise SystemExit(f"Add these names to TOPICS in scripts/write_reference.py: {', '.join(missing)}")
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main()
