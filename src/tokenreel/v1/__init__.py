"""Generated from protos/tokenreel/v1 by `make stubs`."""
