# What `docker compose up` builds from TOKENREEL_CORPUS, when no TOKENREEL_RECIPE is given.
tokenizer: bytes
validation: 0.01
sources:
  default: {inputs: [corpus]}
