"""The loader, and a reference trainer that uses it. Only the latter needs torch."""
