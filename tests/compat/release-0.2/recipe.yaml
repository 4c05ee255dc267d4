tokenizer: bytes
unit_bytes: 1024
sources:
  prose: {inputs: "prose-*.jsonl"}
  code: {inputs: code.jsonl, fields: score}
  chat: {inputs: chat.jsonl, chat: {key: messages, template: template.jinja, max_tokens: 64}}
validation: 0.1
