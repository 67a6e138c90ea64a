"""Which tokenizer and template a job asks for, known without importing transformers."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from aios_ray import pretrained
from aios_ray.errors import AiosError
from aios_ray.job import TokenizerSettings
from aios_ray.tokenization.templates.registry import resolve_template

BUNDLE_FORMAT = 1

TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer*.json",
    "vocab.*",
    "*.model",
    "*.tiktoken",
)


@dataclass(frozen=True)
class TokenizerSpec:
    name: str
    folder: Path
    settings: TokenizerSettings
    template: str | None
    """The chat template's text, or None for the tokenizer's own."""
    template_source: str
    trust_remote_code: bool
    content: dict[str, object]
    """All that decides the bundle. It holds no path or name."""

    @property
    def digest(self) -> str:
        return text_digest(json.dumps(self.content, sort_keys=True))[:32]


def find_tokenizer(
    name: str, revision: str, settings: TokenizerSettings, trust_remote_code: bool = False
) -> TokenizerSpec:
    template, template_source = resolve_template(settings.chat_template, name)
    patterns = (*TOKENIZER_FILES, "*.py") if trust_remote_code else TOKENIZER_FILES
    folder = pretrained.fetch(name, revision, (*patterns, "config.json")).folder
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    files = {
        relative: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if pretrained.matches(relative := path.relative_to(folder).as_posix(), patterns) and path.is_file()
    }
    if not files:
        raise AiosError(f"{name} holds no tokenizer files. Set tokenizer.name_or_path to one that does.")
    content: dict[str, object] = {
        "bundle_format": BUNDLE_FORMAT,
        "tokenizer": text_digest(json.dumps([files, _class_hints(folder)], sort_keys=True)),
        "template": None if template is None else text_digest(template),
        # The order of the keys inside a value stays: a template may write them in that order.
        "template_args": json.dumps(dict(sorted(settings.template_args.items()))),
        "add_bos": settings.add_bos,
    }
    if settings.reserved_slot_tokens:
        content["reserved_slot_tokens"] = list(settings.reserved_slot_tokens)
    return TokenizerSpec(name, folder, settings, template, template_source, trust_remote_code, content)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _class_hints(folder: Path) -> list[object]:
    """Return the part of the model's configuration by which transformers picks a tokenizer class."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
        return [config.get("model_type"), config.get("tokenizer_class")]
    except (ValueError, AttributeError) as error:
        raise AiosError(f"{path} is not a JSON object. Download or save the model again.") from error
