tokenizer: bytes
unit_bytes: 1024
sources:
  prose: {inputs: "prose-*.jsonl"}
  code: {inputs: code.jsonl}
validation: 0.1
