"""Which share of each step this process reads, and how it compares notes with the others."""
