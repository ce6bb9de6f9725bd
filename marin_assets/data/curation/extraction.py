"""The main text of a web page, as a document."""

from marin_assets.data.curation.documents import Decision, Document, removed
from marin_assets.data.readers.records import RecordError
from marin_assets.data.readers.web import to_main_text


def extract_main_text(page: Document) -> Decision:
    try:
        text = to_main_text(page.text, fields := dict(page.fields))
    except RecordError:
        return removed(page, "nested_too_deeply")
    return Decision(page._replace(text=text, fields=fields)) if text.strip() else removed(page, "no_main_text")
