"""Steps for recorded speech. docs/templates.md describes them."""
