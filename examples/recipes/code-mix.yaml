# Code with fill-in-the-middle, mixed with prose. Train on it with layout="bestfit" and
# seq_len=2048, so that every frame stays whole. Point `inputs` at your own files.
tokenizer: bigcode/starcoder2-3b
tokens: 2B
validation: {fraction: 0.005, tokens: 5M}
sources:
  python:
    inputs: ["corpus/python/*.parquet"]
    text_key: content
    weight: 5
    shuffle_files: true
    fim: &fim
      rate: 0.5
      chunk_tokens: 2048
      prefix: <fim_prefix>
      middle: <fim_middle>
      suffix: <fim_suffix>
  repositories:
    inputs: ["corpus/repositories/**/*.go", "corpus/repositories/**/*.rs"]
    weight: 3
    shuffle_files: true
    fim: *fim
  prose:
    inputs: [corpus/prose.jsonl.zst]
    weight: 2
