# What `docker compose up` builds by default. `corpus` is Python's own library.
tokenizer: bytes
validation: 0.05
unit_bytes: 256  # far too small for real use: it slows the build, for the trainer to follow
sources:
  default: {inputs: [corpus], document: paragraph}
