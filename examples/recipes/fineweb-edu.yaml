# Ten billion GPT-2 tokens of FineWeb-Edu, streamed from the Hub. The dataset takes about 21 GB.
#   tokenreel build --recipe examples/recipes/fineweb-edu.yaml --out data/fineweb-edu
tokenizer: openai-community/gpt2
tokens: 10B
validation: {fraction: 0.002, tokens: 10M}
sources:
  fineweb-edu:
    inputs: ["hf://datasets/HuggingFaceFW/fineweb-edu?config=sample-100BT"]
    shuffle_files: true
