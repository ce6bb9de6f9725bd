"""Steps that read documents and write documents. docs/curation.md describes them."""
