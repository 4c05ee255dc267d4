"""Whether a source reads a Hub dataset's files as `datasets` would, given the dataset's card."""

import codecs
from collections.abc import Iterator
from typing import Any

from tokenreel.builder.source_recipe import SourceRecipe

_KNOWN = ("TextConfig", "JsonConfig", "CsvConfig", "ParquetConfig", "ArrowConfig")
# These choose files, or columns, or only how fast they are read.
_HARMLESS = """name version data_dir data_files description features columns usecols chunksize
batch_size block_size use_threads newlines_in_values fragment_scan_options engine memory_map verbose
keep_default_na na_filter"""
_DOCUMENTS = {"line": "line", "paragraph": "paragraph", "document": "file"}


def differences(config: Any, source: SourceRecipe) -> Iterator[str]:
    """Each way in which the documents would differ, with the option that mends it, if any."""
    kind = type(config)
    if kind.__name__ not in _KNOWN:
        yield f"its files are of the kind {kind.__name__.removesuffix('Config')}"
        return
    defaults = vars(kind())
    options = {key: value for key, value in vars(config).items() if value != defaults.get(key)}

    if kind.__name__ == "TextConfig":
        document = _DOCUMENTS[options.pop("sample_by", "line")]
        if document != source.document or source.separator:
            yield f"each {document} is a document, so give --document {document}"
    if (field := options.pop("field", None)) != source.records_key and field:
        yield f"its records are under {field!r}, so give --records-key {field}"
    separator = options.pop("sep", None)
    delimiter = options.pop("delimiter", separator)
    is_tsv = all(".tsv" in url for urls in config.data_files.values() for url in urls)
    if delimiter not in (None, source.delimiter) and not (delimiter == "\t" and is_tsv):
        yield f"its delimiter is {delimiter!r}, so set that as `delimiter` in a recipe"
    if options.get("quoting") == 3 and options.pop("quoting") and source.quotes:  # QUOTE_NONE
        yield "its quotes are ordinary characters, so give --no-quotes"
    encoding = codecs.lookup(options.pop("encoding", "utf-8")).name
    if encoding not in (source.encoding, "utf-8", "utf-8-sig"):
        yield f"its files are in {encoding}, so give --encoding {encoding}"
    for key in sorted(options.keys() - _HARMLESS.split()):
        yield f"its card sets `{key}`, which tokenreel cannot apply"
