"""The builder as a gRPC service, and its client."""
