# What `docker compose up` builds. `corpus` is TOKENREEL_CORPUS, or else Python's own library.
tokenizer: bytes
validation: 0.05
sources:
  default: {inputs: [corpus]}
